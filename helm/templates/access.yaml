{{- /* The daemon launches runs, and runs launch steps. The web server cancels runs; the code server clears up after them. */}}
{{- range $name := list "daemon" "runs" "webserver" "code" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hs.metadata" (list $ $name) | nindent 2 }}
  {{- if has $name (list "runs" "code") }}
  annotations: {{ toJson $.Values.runs.serviceAccountAnnotations }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "hs.metadata" (list $ $name) | nindent 2 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  {{- if has $name (list "daemon" "runs") }}
  - {apiGroups: [batch], resources: [jobs], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods, pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "hs.metadata" (list $ $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-{{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name }}-{{ $name }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
