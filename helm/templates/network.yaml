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
{{- with .Values.networkPolicy.webserverFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hs.metadata" (list $ "webserver") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "hs.selector" (list $ "webserver") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports: [{port: {{ $.Values.webserver.port }}}]
{{- end }}
{{- end }}
