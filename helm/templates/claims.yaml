{{- $wanted := dict }}
{{- if not .Values.store.url }}{{ $_ := set $wanted "store" .Values.store.volume }}{{ end }}
{{- if .Values.modelCache.enabled }}{{ $_ := set $wanted "models" .Values.modelCache.volume }}{{ end }}
{{- range $name, $volume := $wanted }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "hs.metadata" (list $ $name) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $volume.accessMode }}]
  resources: {requests: {storage: {{ $volume.size }}}}
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
