"""What `doctor` says to try, by the words in which Kubernetes or the Pod has failed."""

import re

# The first that matches is given. A pilot's log may speak of our own server in much the same words.
_ADVICE = {
    r"can't use the (kubeconfig|service)|Kubernetes at .*(credentials|CERTIFICATE)": (
        "`kubectl get jobs` must work, with no prompt, for `options.kubeconfig` and `options.context`."
    ),
    r"can't reach Kubernetes|Kubernetes.* gave no answer in": (
        "Check the server's address in the kubeconfig. If it is only slow, raise `command_timeout_seconds`."
    ),
    r"may not .* in the namespace|cannot (create|list|get|delete) resource|namespaces \S+ not found": (
        "`queue` must be a namespace in which the agent has the Role of config/kubernetes-role.yaml."
    ),
    r"ErrImage|ImagePullBackOff|InvalidImageName": (
        "Check `options.image`, and `options.image_pull_secrets` if its registry is private."
    ),
    r"(exceeded|failed) quota|usage per (Container|Pod)": (
        "Compare `slots`, `memory_mb`, `disk_mb` and `gpus` with `kubectl describe quota,limitrange`."
    ),
    r"Unschedulable": (
        "Compare `slots`, `memory_mb`, `gpus`, `options.node_selector` and `options.tolerations` with "
        "`kubectl describe nodes`. If the cluster is busy or adding a node, raise --timeout."
    ),
    r"FailedCreate:|FailedMount|CreateContainer|is invalid|decoding error|cannot be handled|webhook": (
        "Check `options.pod_patch` and what the other options name. `--until script` shows the Job."
    ),
    r"OOMKilled": "Raise `memory_mb`.",
    r"StartError|(python[\d.]*|cp): not found": "`options.image` needs /bin/sh, cp, and Python 3.9 or newer.",
    r"never reached the server|Cut off": (
        "Pods must reach the server at the address in the agent's login, which can't be a loopback one. "
        "Check the namespace's NetworkPolicy, or export a proxy in `setup`."
    ),
}


def advice(words: str) -> str:
    return next((text for pattern, text in _ADVICE.items() if re.search(pattern, words)), "")
