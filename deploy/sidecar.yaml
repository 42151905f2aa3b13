# One proxy in each pod, in front of a server that listens on 127.0.0.1:3001. Point your Service at the port "mcp".
# First: kubectl create secret generic mcp-audit --from-literal=key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcp-server
spec:
  replicas: 2
  selector:
    matchLabels: {app: mcp-server}
  template:
    metadata:
      labels: {app: mcp-server, job: mcp-audit} # Prometheus's usual labelmap rule copies `job` to the target
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 30
      initContainers:
        - name: server
          image: your-mcp-server
          restartPolicy: Always # a native sidecar: starts before the proxy, and stops after the proxy has drained
          startupProbe: # the proxy starts after this passes; tcpSocket cannot reach a server on 127.0.0.1
            exec:
              command: [bash, -c, ": > /dev/tcp/127.0.0.1/3001"] # use any command that the server's image has
            periodSeconds: 2
            failureThreshold: 60
      containers:
        - name: audit
          image: mcp-audit:0.1.0 # built from deploy/Dockerfile
          imagePullPolicy: Never # load it onto the nodes, or put your registry in the name and use IfNotPresent
          args: ["http://127.0.0.1:3001/mcp", "--drain", "20", "--report", "/data/report.json", "--fail-on", "never"]
          env:
            - name: MCP_AUDIT_KEY
              valueFrom:
                secretKeyRef: {name: mcp-audit, key: key}
          ports:
            - {name: mcp, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            initialDelaySeconds: 15
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 300Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: audit, mountPath: /data}
      volumes:
        - name: audit
          emptyDir: {}
