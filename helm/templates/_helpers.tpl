{{- define "hs.image" -}}
{{- $image := .Values.image -}}
{{- required "Set image.repository to where you pushed the image built from the Dockerfile." $image.repository -}}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end -}}
{{- end }}

{{/* The next three templates take (list $ component). */}}
{{- define "hs.selector" -}}
hs-assets/release: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "hs.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "hs.selector" . | nindent 2 }}
  app.kubernetes.io/name: hs-assets
  app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
{{- end }}

{{- define "hs.host" -}}
{{ (first .).Release.Name }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "hs.databaseHost" -}}
{{ .Values.postgresql.host | default (include "hs.host" (list . "postgresql")) }}
{{- end }}

{{- define "hs.password" -}}
secretKeyRef:
  name: {{ .Values.postgresql.existingSecret | default (printf "%s-postgresql" .Release.Name) | quote }}
  key: password
{{- end }}

{{/* Takes the user id. Together with the next template, it meets the Pod Security Standard `restricted`. */}}
{{- define "hs.podSecurity" -}}
runAsNonRoot: true
runAsUser: {{ int64 . }}
runAsGroup: {{ int64 . }}
fsGroup: {{ int64 . }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The security context of a pod that runs the image. */}}
{{- define "hs.imageSecurity" -}}
{{ include "hs.podSecurity" .Values.user }}
{{- with .Values.supplementalGroups }}
supplementalGroups: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The next two templates are for every pod that Helm manages. This one takes (list $ component). */}}
{{- define "hs.podLabels" -}}
{{ merge (include "hs.selector" . | fromYaml) (first .).Values.podLabels | toJson }}
{{- end }}

{{- define "hs.placement" -}}
enableServiceLinks: false
imagePullSecrets: {{ include "hs.pullSecrets" . }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* A container of the image, without its name and command. Takes (list $ surroundings resources). */}}
{{- define "hs.container" -}}
{{- $ := first . -}}
image: {{ include "hs.image" $ | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{ toJson (last .) }}
securityContext: {{- include "hs.containerSecurity" $ | nindent 2 }}
{{ omit (index . 1) "volumes" | toYaml }}
{{- end }}

{{/*
The spec of a Job that runs one command, with no access to Kubernetes. Takes a dict with `root`, `component`,
`command`, `resources`, `surroundings` and, for a cloud role, `account`.
*/}}
{{- define "hs.jobSpec" -}}
{{- $ := .root -}}
backoffLimit: 0
ttlSecondsAfterFinished: {{ int64 $.Values.runs.keepFinishedSeconds }}
template:
  metadata:
    labels: {{ include "hs.podLabels" (list $ .component) }}
    annotations: {{ toJson $.Values.podAnnotations }}
  spec:
    restartPolicy: Never
    automountServiceAccountToken: false
    {{- with .account }}
    serviceAccountName: {{ $.Release.Name }}-{{ . }}
    {{- end }}
    {{- include "hs.placement" $ | nindent 4 }}
    securityContext: {{- include "hs.imageSecurity" $ | nindent 6 }}
    volumes: {{ toJson .surroundings.volumes }}
    containers:
      - name: {{ .component }}
        command: {{ toJson .command }}
        terminationMessagePolicy: FallbackToLogsOnError
        {{- include "hs.container" (list $ .surroundings .resources) | nindent 8 }}
{{- end }}

{{/* The data of a ConfigMap that holds the recipes. */}}
{{- define "hs.recipes" -}}
{{- range $name, $recipe := .Values.recipes }}
{{- if $recipe }}
{{ $name }}.yaml: {{ kindIs "string" $recipe | ternary $recipe (toYaml $recipe) | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{- define "hs.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "hs.pullSecrets" -}}
[{{ range .Values.imagePullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end }}

{{/*
What a pod of the image is given. Takes (list $ works): only the pods that work on recipes
(all but the daemon and the web server) see the data, the store and the credentials.
*/}}
{{- define "hs.surroundings" -}}
{{- $ := first . }}
{{- $works := last . }}
{{- $root := $.Values.mountPath }}
{{- $claims := dict }}
{{- if not $.Values.store.url }}
{{- $_ := set $claims "store" ($.Values.store.volume.existingClaim | default (printf "%s-store" $.Release.Name)) }}
{{- end }}
{{- if $.Values.modelCache.enabled }}
{{- $_ := set $claims "models" ($.Values.modelCache.volume.existingClaim | default (printf "%s-models" $.Release.Name)) }}
{{- end }}
{{- with $.Values.data.existingClaim }}
{{- $_ := set $claims "data" . }}
{{- end }}
env:
  - name: PGPASSWORD
    valueFrom: {{- include "hs.password" $ | nindent 6 }}
envFrom:
  - configMapRef: {name: {{ $.Release.Name }}-env}
  {{- if $works }}
  {{- range $.Values.secrets }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: {{ $root }}/home}
  - {name: instance, mountPath: {{ $root }}/home/dagster.yaml, subPath: dagster.yaml}
  - {name: instance, mountPath: {{ $root }}/home/workspace.yaml, subPath: workspace.yaml}
  {{- if $works }}
  - {name: recipes, mountPath: {{ $root }}/recipes}
  {{- range $name, $claim := $claims }}
  - {name: {{ $name }}, mountPath: {{ $root }}/{{ $name }}, readOnly: {{ eq $name "data" }}}
  {{- end }}
  {{- range $.Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: home, emptyDir: {}}
  - {name: instance, configMap: {name: {{ $.Release.Name }}-instance}}
  {{- if $works }}
  - {name: recipes, configMap: {name: {{ $.Release.Name }}-recipes}}
  {{- range $name, $claim := $claims }}
  - {name: {{ $name }}, persistentVolumeClaim: {claimName: {{ quote $claim }}, readOnly: {{ eq $name "data" }}}}
  {{- end }}
  {{- range $.Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}
