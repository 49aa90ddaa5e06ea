apiVersion: batch/v1
kind: CronJob
metadata: {{- include "hs.metadata" (list . "gc") | nindent 2 }}
spec:
  schedule: {{ quote .Values.gc.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- $command := list "hs-assets" "gc" }}
      {{- if .Values.gc.delete }}{{ $command = append $command "--delete" }}{{ end }}
      {{- $pod := include "hs.surroundings" (list . true) | fromYaml }}
      {{- $job := dict "root" . "component" "gc" "command" $command "resources" .Values.gc.resources "surroundings" $pod "account" "code" }}
      {{- include "hs.jobSpec" $job | nindent 6 }}
