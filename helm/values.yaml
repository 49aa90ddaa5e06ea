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

# Models from the hub, downloaded once for all pods. Without it every GPU pod downloads its own.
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

# The environment of the code server, runs and steps. Credentials belong in `secrets`, never in `env`.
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
  webserverFrom: []  # more NetworkPolicy peers, such as a proxy that asks for a login

# Where the four long-running pods are scheduled. A recipe's `cluster` section places its steps.
nodeSelector: {}
tolerations: []

user: 1000  # the user and group id of the pods that run the image
mountPath: /hs-assets  # holds recipes/, data/, store/, models/ and home/
listenAddress: 0.0.0.0  # "::" on an IPv6 cluster
instance: {}  # merged over the generated dagster.yaml
