# Four workers and two servers, as one Indexed Job. This manifest has not been run on a Kubernetes cluster.
#
#   kubectl create secret generic gradwire-train --from-file=token=<(openssl rand -hex 32)
#   kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: gradwire-train
spec:
  clusterIP: None  # Gives each pod a name: gradwire-train-INDEX.gradwire-train.
  publishNotReadyAddresses: true
  selector:
    job-name: gradwire-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gradwire-train
spec:
  completionMode: Indexed
  completions: 6
  parallelism: 6
  backoffLimit: 0  # One pod cannot rejoin a running job.
  template:
    spec:
      subdomain: gradwire-train
      restartPolicy: Never
      containers:
        - name: train
          image: YOUR_IMAGE  # With gradwire and train.py.
          command: ["python", "train.py"]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "6"
            - name: GRADWIRE_SERVER_RANKS  # Without it, all six pods train.
              value: "0-1"
            - name: MASTER_ADDR  # The scheduler listens here, on MASTER_PORT + 1.
              value: gradwire-train-0.gradwire-train
            - name: MASTER_PORT
              value: "29500"
            - name: GRADWIRE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gradwire-train
                  key: token
