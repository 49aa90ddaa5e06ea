{{- $database := .Values.postgresql }}
{{- if $database.host }}
{{- $_ := required "With postgresql.host, set postgresql.existingSecret to a Secret with the key `password`." $database.existingSecret }}
{{- else }}
{{- if not $database.existingSecret }}
{{- $standing := lookup "v1" "Secret" .Release.Namespace (printf "%s-postgresql" .Release.Name) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "hs.metadata" (list . "postgresql") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}  # kept, like the database's volume
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $standing | quote }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "hs.metadata" (list . "postgresql") | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-postgresql
  replicas: 1
  selector:
    matchLabels: {{- include "hs.selector" (list . "postgresql") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "hs.podLabels" (list . "postgresql") }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      {{- include "hs.placement" . | nindent 6 }}
      securityContext: {{- include "hs.podSecurity" 999 | nindent 8 }}
      containers:
        - name: postgresql
          image: {{ quote $database.image }}
          args:
            - postgres
            - --listen_addresses={{ .Values.listenAddress }}
            - --max_connections={{ add 100 (mul 10 .Values.runs.maxConcurrent) }}
          env:
            - {name: PGDATA, value: {{ .Values.mountPath }}/postgresql/data}
            - {name: PGPORT, value: {{ quote $database.port }}}
            - {name: POSTGRES_DB, value: {{ quote $database.database }}}
            - {name: POSTGRES_USER, value: {{ quote $database.user }}}
            - name: POSTGRES_PASSWORD
              valueFrom: {{- include "hs.password" . | nindent 16 }}
          ports: [{containerPort: {{ $database.port }}}]
          {{- $ready := list "pg_isready" "--host=localhost" "--username" $database.user "--dbname" $database.database }}
          startupProbe: {exec: {command: {{ toJson $ready }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120}
          readinessProbe: {exec: {command: {{ toJson $ready }}}, periodSeconds: 20, timeoutSeconds: 10}
          livenessProbe: {exec: {command: {{ toJson $ready }}}, periodSeconds: 60, timeoutSeconds: 30, failureThreshold: 5}
          resources: {{ toJson $database.resources }}
          securityContext: {{- include "hs.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: {{ .Values.mountPath }}/postgresql}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $database.size }}}}
        {{- with $database.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "hs.metadata" (list . "postgresql") | nindent 2 }}
spec:
  type: ClusterIP
  selector: {{- include "hs.selector" (list . "postgresql") | nindent 4 }}
  ports: [{port: {{ $database.port }}}]
{{- end }}
