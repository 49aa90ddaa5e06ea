{{/* dagster.yaml. Dagster copies it into the arguments of every Job, so it must hold no secret. */}}
{{- define "hs.instance" -}}
{{- $database := .Values.postgresql }}
{{- $runs := .Values.runs }}
{{- $pod := include "hs.surroundings" (list . true) | fromYaml }}
{{- if dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "" $runs.affinity }}
{{- fail "A required node affinity in runs.affinity would become an alternative to a recipe's own. Use runs.nodeSelector." }}
{{- end }}
telemetry: {enabled: false}
nux: {enabled: false}
storage:
  postgres:
    # The driver finds the password in PGPASSWORD.
    postgres_url: "postgresql+psycopg2://{{ urlquery $database.user }}@{{ include "hs.databaseHost" . }}:{{ $database.port }}/{{ $database.database }}?sslmode={{ $database.sslMode }}"
# Pods share no disk with the web server. Their output is in `kubectl logs`.
compute_logs: {module: dagster._core.storage.noop_compute_log_manager, class: NoOpComputeLogManager}
concurrency:
  runs: {max_concurrent_runs: {{ $runs.maxConcurrent }}}
  pools: {granularity: run, default_limit: {{ $runs.maxOnGpus }}}
run_monitoring:
  enabled: true
  poll_interval_seconds: {{ $runs.tickSeconds }}
  start_timeout_seconds: {{ int64 $runs.startSeconds }}
  max_resume_run_attempts: 0
# The sensor alone retries, and asks only for what is still missing.
run_retries: {enabled: false}
retention:
  sensor: {purge_after_days: {skipped: 7, failure: 30}}
run_launcher:
  module: dagster_k8s
  class: K8sRunLauncher
  config:
    job_namespace: {{ quote .Release.Namespace }}
    job_image: {{ include "hs.image" . | quote }}
    image_pull_policy: {{ .Values.image.pullPolicy }}
    image_pull_secrets: {{ include "hs.pullSecrets" . }}
    service_account_name: {{ .Release.Name }}-runs
    instance_config_map: {{ .Release.Name }}-instance
    dagster_home: {{ .Values.mountPath }}/home
    load_incluster_config: true
    fail_pod_on_run_failure: true
    labels: {hs-assets/release: {{ quote .Release.Name }}}
    # Steps inherit all of this, so it holds no limit.
    run_k8s_config:
      {{- $metadata := dict "labels" $runs.labels "annotations" $runs.annotations }}
      job_metadata: {{ toJson $metadata }}
      pod_template_spec_metadata: {{ toJson $metadata }}
      job_spec_config: {ttlSecondsAfterFinished: {{ int64 $runs.keepFinishedSeconds }}}
      pod_spec_config:
        enableServiceLinks: false
        {{- range $key, $value := pick $runs "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
        {{- if $value }}
        {{ $key }}: {{ toJson $value }}
        {{- end }}
        {{- end }}
        securityContext: {{- include "hs.imageSecurity" . | nindent 10 }}
        volumes: {{ toJson $pod.volumes }}
      container_config:
        securityContext: {{- include "hs.containerSecurity" . | nindent 10 }}
        resources: {requests: {{ toJson $runs.requests }}}
        env: {{ toJson $pod.env }}
        envFrom: {{ toJson $pod.envFrom }}
        volumeMounts: {{ toJson $pod.volumeMounts }}
{{- end }}
