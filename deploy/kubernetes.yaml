# Two CPU replicas, each with a volume for its model and its disk cache. Build deploy/Dockerfile, push the
# image, name it below, and then:
#
#   kubectl create secret generic hybrid --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hybrid
spec:
  replicas: 2
  serviceName: hybrid-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: hybrid}
  template:
    metadata:
      labels: {app: hybrid}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 100  # the pause, --drain-timeout, and saving the cache
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or every start would open the cache's files to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hybrid
          image: hybrid:0.2.0
          args: ["qwen3.5:4b", "--context-length", "65536", "--cache-ram", "2G", "--cache-disk", "10G"]
          env:
            - name: HYBRID_API_KEY
              valueFrom:
                secretKeyRef: {name: hybrid, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {cpu: "8", memory: 10Gi}  # threads follow the CPU limit; see `hybrid serve plan`
          startupProbe:  # 200 once the model is loaded; the first start also downloads it
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          livenessProbe:  # 503 when the worker has stalled
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:  # 503 while loading or draining, but not while busy
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop:  # lets the Service drop the pod before it starts to refuse
              exec:
                command: ["sleep", "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# For clients. Each stays with the replica that holds its conversations.
apiVersion: v1
kind: Service
metadata:
  name: hybrid
spec:
  selector: {app: hybrid}
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# Names each replica (hybrid-0.hybrid-replicas, ...), for Prometheus and for nginx's upstream list.
apiVersion: v1
kind: Service
metadata:
  name: hybrid-replicas
spec:
  clusterIP: None
  selector: {app: hybrid}
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8080, targetPort: http}
