# A stock verbs server on rfx, on the pod's own interface. Build the image from Debian 12, with
# the rfx package and ibverbs-utils.
apiVersion: v1
kind: Pod
metadata:
  name: rfx-example
spec:
  automountServiceAccountToken: false
  containers:
    - name: server
      image: registry.example/rfx-example:1
      # Kubernetes gives added capabilities only to root, so setpriv hands three of them to an
      # ordinary user and drops the rest. The UDP link needs no capability at all.
      command:
        - setpriv
        - --reuid=65534
        - --regid=65534
        - --clear-groups
        - --inh-caps=-all,+net_raw,+net_admin,+bpf
        - --ambient-caps=-all,+net_raw,+net_admin,+bpf
        - rfx
        - run
        - --link=xdp
        - --
      args: [ibv_rc_pingpong, -g, "1", -e]
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile:
          type: RuntimeDefault
        capabilities:
          drop: [ALL]
          add: [NET_RAW, NET_ADMIN, BPF, SETUID, SETGID]
