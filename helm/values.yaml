# docs/cluster.md explains how to get from an empty cluster to a first draft.

# Built from the project's Dockerfile and pushed by you: none is published. Every pod but PostgreSQL runs it.
image:
  repository: ""
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:..., which takes precedence over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []  # names of Secrets

# Recipes by name, each the text of a recipe file (--set-file recipes.NAME=FILE) or the same as values.
# An upgrade that changes only these restarts nothing.
recipes: {}

# Where every result goes: an object store such as s3://bucket/folder, or else a volume.
store:
  url: ""
  volume:
    existingClaim: ""
    size: 2Ti
    storageClass: ""  # default: the cluster's
    accessMode: ReadWriteMany  # ReadWriteOnce is enough on a single node

# Models from the hub and compiled kernels, for all pods. Without it every GPU pod downloads and compiles its own.
modelCache:
  enabled: true
  volume:
    existingClaim: ""
    size: 200Gi
    storageClass: ""
    accessMode: ReadWriteMany

# Your PersistentVolumeClaim with datasets and local models, mounted read-only. Recipes reach it as ../data.
data:
  existingClaim: ""

# The environment of the pods that use the store. Credentials belong in `secrets`, never in `env`.
secrets: []  # names of Secrets whose keys become variables: HF_TOKEN, AWS_SECRET_ACCESS_KEY, ...
env: {}  # AWS_ENDPOINT_URL, AWS_DEFAULT_REGION, ...
extraVolumes: []
extraVolumeMounts: []

runs:
  maxConcurrent: 16
  maxOnGpus: 4  # the limit of Dagster's pool `gpu`. It counts runs, however many GPUs each uses.
  startSeconds: 1800  # how long a run's pod may take to start, including the image pull
  keepFinishedSeconds: 86400  # finished Jobs stay this long, for their logs
  tickSeconds: 30  # between the sensor's ticks, and between checks for dead runs
  requests: {cpu: 250m, memory: 1Gi}  # for a run's pod, and for a step whose recipe sets none
  serviceAccountAnnotations: {}  # for a cloud role in place of keys. The code server gets them too.
  # The rest goes to the Job and the pod of every run and step. A recipe's `cluster` section adds to it, and overrides it.
  annotations:  # an autoscaler that moved a run's small pod would end its GPU step too
    karpenter.sh/do-not-disrupt: "true"
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
  labels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A CronJob that runs `hs-assets gc`. docs/storage.md lists what that deletes.
gc:
  schedule: "0 12 * * 0"  # in UTC. Choose a quiet time: while a run is in progress, it frees less.
  delete: false  # false only lists what could be freed, in the Job's log
  resources:
    requests: {cpu: 500m, memory: 4Gi}

webserver:
  port: 3000
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
daemon:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
codeServer:
  port: 4000
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}
reports:
  port: 3001
  url: ""  # where a browser finds them, for the UI's links. Default: the port, forwarded to 127.0.0.1
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

postgresql:
  host: ""  # your PostgreSQL server. If this is empty, the chart runs one.
  port: 5432
  database: dagster
  user: dagster
  sslMode: prefer
  existingSecret: ""  # with the key `password`. Needed with `host`; otherwise one is made, and kept.
  image: postgres:18.1-bookworm
  size: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

# Dagster's UI has no login, and whoever reaches it can start Jobs. So only the release's pods may reach it.
networkPolicy:
  enabled: true
  webserverFrom: []  # more NetworkPolicy peers, such as a proxy that asks for a login. They reach the reports too.

# For the long-running pods, gc and the install checks. Runs and steps go by `runs`, and by their recipe.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}

user: 1000  # the user and group id of the pods that run the image
supplementalGroups: []  # their other groups, such as the one that owns a shared volume
mountPath: /hs-assets  # holds recipes/, data/, store/, models/ and home/
listenAddress: 0.0.0.0  # "::" on an IPv6 cluster
instance: {}  # merged over the generated dagster.yaml
