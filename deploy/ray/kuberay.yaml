# For KubeRay 1.5.1 or later. Build deploy/Dockerfile with --build-arg EXTRAS=ray, and put its
# name in place of registry.example/paddock:ray. Make the clients' key first:
#
#   kubectl create secret generic paddock-api-key --from-literal=api-key=$(openssl rand -hex 16)
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paddock
spec:
  entrypoint: paddock serve HuggingFaceTB/SmolLM2-360M-Instruct --ray auto
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # That of the image: `ray --version`.
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      # The head runs the controller and no worker.
      rayStartParams: {num-cpus: "0", object-store-memory: "100000000", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: paddock, app.kubernetes.io/component: controller}
        spec:
          enableServiceLinks: false
          securityContext: &pod
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: &image registry.example/paddock:ray
              securityContext: &container
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env:
                - name: PADDOCK_API_KEY
                  valueFrom:
                    secretKeyRef: {name: paddock-api-key, key: api-key}
              resources:
                limits: {cpu: 2, memory: 6Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {object-store-memory: "100000000"}
        template:
          spec:
            enableServiceLinks: false
            securityContext: *pod
            containers:
              - name: ray
                image: *image
                securityContext: *container
                # Otherwise workers run at nice 15, and only root could undo that.
                env: [{name: RAY_worker_niceness, value: "0"}]
                # Requests default to these, so the pod is Guaranteed.
                resources:
                  limits: {cpu: 16, memory: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: paddock-api
spec:
  selector: {app.kubernetes.io/name: paddock, app.kubernetes.io/component: controller}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
