{{- $workspace := printf "%s/home/workspace.yaml" .Values.mountPath }}
{{- $parts := dict "webserver" .Values.webserver "daemon" .Values.daemon "code" .Values.codeServer "reports" .Values.reports }}
{{- range $name, $part := $parts }}
{{- $hasStore := has $name (list "code" "reports") }}
{{- $pod := include "hs.surroundings" (list $ $hasStore) | fromYaml }}
{{- $container := include "hs.container" (list $ $pod $part.resources) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hs.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two daemons would both launch runs
  selector:
    matchLabels: {{- include "hs.selector" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels: {{ include "hs.podLabels" (list $ $name) }}
      {{- $checksum := include (print $.Template.BasePath "/settings.yaml") $ | sha256sum }}
      annotations: {{ merge (dict "checksum/settings" $checksum) $.Values.podAnnotations | toJson }}
    spec:
      {{- if eq $name "reports" }}
      serviceAccountName: {{ $.Release.Name }}-code  # for its cloud role
      automountServiceAccountToken: false
      {{- else }}
      serviceAccountName: {{ $.Release.Name }}-{{ $name }}
      {{- end }}
      {{- include "hs.placement" $ | nindent 6 }}
      securityContext: {{- include "hs.imageSecurity" $ | nindent 8 }}
      volumes: {{- toYaml $pod.volumes | nindent 8 }}
      {{- if not $hasStore }}
      initContainers:
        - name: database
          command:
            - bash
            - -ec
            - |
              until (: <"/dev/tcp/$0/$1") 2>/dev/null; do echo "Waiting for PostgreSQL at $0:$1"; sleep 2; done
              {{- if eq $name "daemon" }}
              dagster instance migrate
              # A pool's first runs escape its default limit, so the limit is set before any is launched.
              dagster instance concurrency set gpu {{ $.Values.runs.maxOnGpus }}
              {{- end }}
            - {{ include "hs.databaseHost" $ | quote }}
            - {{ quote $.Values.postgresql.port }}
          {{- $container | nindent 10 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- $container | nindent 10 }}
          {{- if eq $name "daemon" }}
          command: [dagster-daemon, run, --workspace, {{ $workspace }}]
          livenessProbe:
            exec: {command: [dagster-daemon, liveness-check]}
            initialDelaySeconds: 120
            periodSeconds: 120
            timeoutSeconds: 60
          {{- else }}
          {{- $address := printf "--host, %q, --port, \"%v\"" $.Values.listenAddress $part.port }}
          {{- $probe := dict "grpc" (dict "port" $part.port "service" "DagsterApi") }}
          {{- if eq $name "code" }}
          {{- $address = replace "\"::\"" "\"[::]\"" $address }}
          command: [dagster, code-server, start, {{ $address }}, --module-name, hs_assets.definitions]
          {{- else if eq $name "reports" }}
          {{- $probe = dict "tcpSocket" (dict "port" $part.port) }}
          {{- $serve := printf "from hs_assets.defs.local.report_server import serve; serve(%q, %v)" $.Values.listenAddress $part.port }}
          command: [python3, -c, {{ quote $serve }}]
          {{- else }}
          {{- $probe = dict "httpGet" (dict "port" $part.port "path" "/server_info") }}
          command: [dagster-webserver, {{ $address }}, --workspace, {{ $workspace }}]
          {{- end }}
          ports: [{containerPort: {{ $part.port }}}]
          startupProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" 60) $probe | toJson }}
          readinessProbe: {{ merge (dict "periodSeconds" 20 "timeoutSeconds" 10) $probe | toJson }}
          livenessProbe: {{ merge (dict "periodSeconds" 60 "timeoutSeconds" 30 "failureThreshold" 5) $probe | toJson }}
          {{- end }}
{{- if $part.port }}
---
apiVersion: v1
kind: Service
metadata: {{- include "hs.metadata" (list $ $name) | nindent 2 }}
spec:
  type: ClusterIP
  selector: {{- include "hs.selector" (list $ $name) | nindent 4 }}
  ports: [{port: {{ $part.port }}}]
{{- end }}
{{- end }}
