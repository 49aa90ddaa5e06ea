{{- /*
Recipes are checked before anything is changed, so a broken one never replaces a sound one. That Job can rely on
nothing else of the release. Storage is checked afterwards, once the claims exist. A failed Job stays, for its log.
*/}}
{{- $root := .Values.mountPath }}
{{- $check := list "python3" "-m" "hs_assets.defs.k8s.install_check" }}
{{- $resources := dict "requests" .Values.runs.requests }}
{{- $recipes := include "hs.recipes" . }}
{{- if $recipes }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hs.metadata" (list . "check-recipes") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{- $recipes | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hs.metadata" (list . "check-recipes") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- $folder := printf "%s/new-recipes" $root }}
  {{- $pod := dict
    "env" (list (dict "name" "HS_ASSETS_RECIPES" "value" $folder) (dict "name" "HOME" "value" "/tmp") (dict "name" "HS_ASSETS_HOME" "value" "/tmp"))
    "volumeMounts" (list (dict "name" "tmp" "mountPath" "/tmp") (dict "name" "recipes" "mountPath" $folder))
    "volumes" (list (dict "name" "tmp" "emptyDir" dict) (dict "name" "recipes" "configMap" (dict "name" (printf "%s-check-recipes" .Release.Name))))
  }}
  {{- $job := dict "root" . "component" "check-recipes" "command" (append $check "recipes") "resources" $resources "surroundings" $pod }}
  {{- include "hs.jobSpec" $job | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hs.metadata" (list . "check-storage") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- $pod := include "hs.surroundings" (list . true) | fromYaml }}
  {{- $command := append $check "storage" }}
  {{- range $pod.volumeMounts }}
  {{- if has .name (list "store" "models" "data") }}
  {{- $command = concat $command (list (ternary "--read" "--write" (eq .name "data")) .mountPath) }}
  {{- end }}
  {{- end }}
  {{- $job := dict "root" . "component" "check-storage" "command" $command "resources" $resources "surroundings" $pod "account" "code" }}
  {{- include "hs.jobSpec" $job | nindent 2 }}
