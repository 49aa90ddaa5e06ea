{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hs.metadata" (list . "private") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {hs-assets/release: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {hs-assets/release: {{ quote .Release.Name }}}
{{- range $name := list "webserver" "reports" }}
{{- with $.Values.networkPolicy.webserverFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hs.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "hs.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports: [{port: {{ (get $.Values $name).port }}}]
{{- end }}
{{- end }}
{{- end }}
