{{- $root := .Values.mountPath -}}
{{- if regexMatch "://[^/@]*:[^@]*@|\\?" .Values.store.url }}
{{- fail "store.url holds a password or a query. Put credentials in a Secret, and name that under `secrets`." }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hs.metadata" (list . "instance") | nindent 2 }}
data:
  dagster.yaml: |
    {{- mustMergeOverwrite (include "hs.instance" . | fromYaml) .Values.instance | toYaml | nindent 4 }}
  workspace.yaml: |
    load_from:
      - grpc_server:
          host: {{ include "hs.host" (list . "code") }}
          port: {{ .Values.codeServer.port }}
          location_name: hs-assets
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hs.metadata" (list . "env") | nindent 2 }}
data:
  {{- /* Without PGTZ Dagster stores a run's times in the server's zone and looks for them in UTC. */}}
  {{- $own := dict
    "USER" "hs-assets"
    "HOME" (printf "%s/home" $root)
    "DAGSTER_HOME" (printf "%s/home" $root)
    "HS_ASSETS_HOME" (printf "%s/home" $root)
    "HS_ASSETS_PROJECT" (printf "%s/%s" .Release.Namespace .Release.Name)
    "HS_ASSETS_RECIPES" (printf "%s/recipes" $root)
    "HS_ASSETS_STORE" (.Values.store.url | default (printf "%s/store" $root))
    "HS_ASSETS_AUTOMATE" "1"
    "HS_ASSETS_TICK_SECONDS" .Values.runs.tickSeconds
    "HS_ASSETS_UI_URL" (printf "http://%s:%v" (include "hs.host" (list . "webserver")) .Values.webserver.port)
    "HS_ASSETS_REPORTS_URL" (.Values.reports.url | default (printf "http://127.0.0.1:%v" .Values.reports.port) | trimSuffix "/")
    "HS_ASSETS_COMPILE_CACHE" (ternary (printf "%s/models/compiled" $root) "" .Values.modelCache.enabled)
    "HF_HUB_CACHE" (printf "%s/%s" $root (ternary "models" "home/models" .Values.modelCache.enabled))
    "HF_HUB_DISABLE_TELEMETRY" "1"
    "DAGSTER_DISABLE_TELEMETRY" "1"
    "PGTZ" "UTC"
    "PYTHONUNBUFFERED" "1"
  }}
  {{- range $name, $value := mustMergeOverwrite $own .Values.env }}
  {{- if regexMatch "(^|_)(TOKEN|SECRET|PASSWORD|KEY)$|^PGPASSWORD$" $name }}
  {{- fail (printf "env.%s looks like a credential. Put it in a Secret, and name that under `secrets`." $name) }}
  {{- end }}
  {{- /* Helm reads every number as a float, and would print 8388608 as 8.388608e+06. */}}
  {{ quote $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
