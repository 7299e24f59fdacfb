# Made by `cargo xtask generate`.
---
# Source: cgwarden/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  # An expression fails on a key without a value, which the agents report better.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [cgwarden.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [cgrouppolicies]
  validations:
    - expression: "[dyn(optional.of(dyn(object)).orValue({}))].all(one, one.all(name, name in [\"apiVersion\",\"kind\",\"metadata\",\"spec\",\"status\"]))"
      message: "unknown field in the policy, which takes apiVersion, kind, metadata, spec, status"
    - expression: "[dyn(optional.of(dyn(object)).?spec.orValue({}))].all(one, one.all(name, name in [\"allowAnnotations\",\"allowOverrides\",\"boost\",\"container\",\"failurePolicy\",\"immutable\",\"inject\",\"mode\",\"onForeignWrite\",\"onShrink\",\"onStall\",\"pod\",\"priority\",\"selector\",\"transitionRules\",\"withPod\"]))"
      message: "unknown field in spec, which takes allowAnnotations, allowOverrides, boost, container, failurePolicy, immutable, inject, mode, onForeignWrite, onShrink, onStall, pod, priority, selector, transitionRules, withPod"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?allowOverrides.orValue({}))].all(one, one.all(name, name in [\"atMost\",\"files\",\"maxTTL\"]))"
      message: "unknown field in spec.allowOverrides, which takes atMost, files, maxTTL"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?boost.orValue({}))].all(one, one.all(name, name in [\"cpu\",\"timeout\",\"until\"]))"
      message: "unknown field in spec.boost, which takes cpu, timeout, until"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?container.orValue({}))].all(one, one.all(name, name in [\"cpu\",\"cpuset\",\"hugetlb\",\"io\",\"memory\",\"oomScoreAdj\",\"unified\"]))"
      message: "unknown field in spec.container, which takes cpu, cpuset, hugetlb, io, memory, oomScoreAdj, unified"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?container.?cpu.orValue({}))].all(one, one.all(name, name in [\"burst\",\"idle\",\"limit\",\"period\",\"weight\"]))"
      message: "unknown field in spec.container.cpu, which takes burst, idle, limit, period, weight"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?container.?cpuset.orValue({}))].all(one, one.all(name, name in [\"cpus\",\"mems\",\"override\"]))"
      message: "unknown field in spec.container.cpuset, which takes cpus, mems, override"
    - expression: "dyn(optional.of(dyn(object)).?spec.?container.?io.orValue([])).all(one, one.all(name, name in [\"device\",\"rbps\",\"riops\",\"wbps\",\"wiops\"]))"
      message: "unknown field in spec.container.io, which takes device, rbps, riops, wbps, wiops"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?container.?memory.orValue({}))].all(one, one.all(name, name in [\"high\",\"low\",\"max\",\"min\",\"oomGroup\",\"swap\"]))"
      message: "unknown field in spec.container.memory, which takes high, low, max, min, oomGroup, swap"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?inject.orValue({}))].all(one, one.all(name, name in [\"annotations\",\"env\",\"podAnnotations\",\"podLabels\"]))"
      message: "unknown field in spec.inject, which takes annotations, env, podAnnotations, podLabels"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?pod.orValue({}))].all(one, one.all(name, name in [\"cpu\",\"cpuset\",\"hugetlb\",\"io\",\"memory\",\"oomScoreAdj\",\"unified\"]))"
      message: "unknown field in spec.pod, which takes cpu, cpuset, hugetlb, io, memory, oomScoreAdj, unified"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?pod.?cpu.orValue({}))].all(one, one.all(name, name in [\"burst\",\"idle\",\"limit\",\"period\",\"weight\"]))"
      message: "unknown field in spec.pod.cpu, which takes burst, idle, limit, period, weight"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?pod.?cpuset.orValue({}))].all(one, one.all(name, name in [\"cpus\",\"mems\",\"override\"]))"
      message: "unknown field in spec.pod.cpuset, which takes cpus, mems, override"
    - expression: "dyn(optional.of(dyn(object)).?spec.?pod.?io.orValue([])).all(one, one.all(name, name in [\"device\",\"rbps\",\"riops\",\"wbps\",\"wiops\"]))"
      message: "unknown field in spec.pod.io, which takes device, rbps, riops, wbps, wiops"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?pod.?memory.orValue({}))].all(one, one.all(name, name in [\"high\",\"low\",\"max\",\"min\",\"oomGroup\",\"swap\"]))"
      message: "unknown field in spec.pod.memory, which takes high, low, max, min, oomGroup, swap"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?selector.orValue({}))].all(one, one.all(name, name in [\"containers\",\"kubeDirector\",\"matchExpressions\",\"matchLabels\",\"namespaces\",\"nodeLabels\",\"percent\",\"qosClasses\",\"runtimeHandlers\"]))"
      message: "unknown field in spec.selector, which takes containers, kubeDirector, matchExpressions, matchLabels, namespaces, nodeLabels, percent, qosClasses, runtimeHandlers"
    - expression: "[dyn(optional.of(dyn(object)).?spec.?selector.?kubeDirector.orValue({}))].all(one, one.all(name, name in [\"app\",\"role\"]))"
      message: "unknown field in spec.selector.kubeDirector, which takes app, role"
    - expression: "dyn(optional.of(dyn(object)).?spec.?selector.?matchExpressions.orValue([])).all(one, one.all(name, name in [\"key\",\"operator\",\"values\"]))"
      message: "unknown field in spec.selector.matchExpressions, which takes key, operator, values"
---
# Source: cgwarden/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "cgwarden"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: cgwarden
  validationActions: [Deny]
---
# Source: cgwarden/templates/identity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "cgwarden-requester"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [cgwarden.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [cgroupoverrides]
  validations:
    - expression: object.spec.requestedBy == request.userInfo.username
      message: spec.requestedBy must be your own user name
      messageExpression: "'spec.requestedBy must be your own user name, ' + request.userInfo.username"
---
# Source: cgwarden/templates/identity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "cgwarden-own-node"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [cgwarden.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [cgroupnodes, cgroupoverrides/status]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cgwarden'
    # The token of a pod names its node. No other token does.
    - name: node-is-known
      expression: has(request.userInfo.extra) && 'authentication.kubernetes.io/node-name' in request.userInfo.extra
  variables:
    - name: node
      expression: request.userInfo.extra['authentication.kubernetes.io/node-name'][0]
  validations:
    - expression: request.resource.resource != 'cgroupnodes' || object.metadata.name == variables.node
      message: an agent may only write the report of its own node
    - expression: >-
        request.resource.resource != 'cgroupoverrides' ||
        object.?status.?node.orValue('') == variables.node && oldObject.?status.?node.orValue(variables.node) == variables.node
      message: an agent may only answer an override in the name of its own node, and not one that another node has answered
---
# Source: cgwarden/templates/identity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "cgwarden-requester"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: cgwarden-requester
  validationActions: [Deny]
---
# Source: cgwarden/templates/identity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "cgwarden-own-node"
  labels:
    app.kubernetes.io/instance: cgwarden
    app.kubernetes.io/name: cgwarden
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: cgwarden-own-node
  validationActions: [Deny]
