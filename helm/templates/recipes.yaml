apiVersion: v1
kind: ConfigMap
metadata: {{- include "hs.metadata" (list . "recipes") | nindent 2 }}
data:
  {{- range $name, $recipe := .Values.recipes }}
  {{- if $recipe }}
  {{ $name }}.yaml: {{ kindIs "string" $recipe | ternary $recipe (toYaml $recipe) | toJson }}
  {{- end }}
  {{- end }}
