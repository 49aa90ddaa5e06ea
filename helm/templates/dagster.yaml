{{- $workspace := printf "%s/home/workspace.yaml" .Values.mountPath }}
{{- $parts := dict "webserver" .Values.webserver "daemon" .Values.daemon "code" .Values.codeServer }}
{{- range $name, $part := $parts }}
{{- $pod := include "hs.surroundings" (list $ (eq $name "code")) | fromYaml }}
{{- $container := omit $pod "volumes" }}
{{- $_ := set $container "image" (include "hs.image" $) }}
{{- $_ := set $container "imagePullPolicy" $.Values.image.pullPolicy }}
{{- $_ := set $container "resources" $part.resources }}
{{- $_ := set $container "securityContext" (include "hs.containerSecurity" $ | fromYaml) }}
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
      labels: {{- include "hs.selector" (list $ $name) | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print $.Template.BasePath "/settings.yaml") $ | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $.Release.Name }}-{{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{ include "hs.pullSecrets" $ }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      securityContext: {{- include "hs.podSecurity" $.Values.user | nindent 8 }}
      volumes: {{- toYaml $pod.volumes | nindent 8 }}
      {{- if ne $name "code" }}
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
          {{- toYaml $container | nindent 10 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- toYaml $container | nindent 10 }}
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
