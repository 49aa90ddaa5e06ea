apiVersion: v1
kind: ConfigMap
metadata: {{- include "hs.metadata" (list . "recipes") | nindent 2 }}
data: {{- include "hs.recipes" . | nindent 2 }}
