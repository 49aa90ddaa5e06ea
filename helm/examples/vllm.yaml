# vLLM with a recipe's released draft. The chart does not install this: copy it, and put in your own names.
# The init container needs only read access to the store. docs/cluster.md explains the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # vLLM would take the Service's VLLM_PORT for one of its own settings
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: draft
          image: REGISTRY/hs-assets:0.1.0
          command: [hs-assets, release, support, --out, /draft]
          env:
            - {name: HS_ASSETS_STORE, value: "s3://my-bucket/store"}
          envFrom:
            - secretRef: {name: store-reader}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: draft, mountPath: /draft}
      containers:
        - name: vllm
          image: REGISTRY/hs-assets:0.1.0  # vLLM's image, with a user that is not root
          command:
            - vllm
            - serve
            - Qwen/Qwen3-8B
            - --speculative-config  # take the method and the length from the line that `hs-assets status` prints
            - '{"model": "/draft", "method": "eagle3", "num_speculative_tokens": 3}'
          ports: [{containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: draft, mountPath: /draft, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: draft, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports: [{port: 8000}]
---
# Its name resolves to every replica, so `monitor.metrics_url: http://vllm-replicas:8000/metrics` reads them all.
apiVersion: v1
kind: Service
metadata:
  name: vllm-replicas
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{port: 8000}]
