"""The real image, built by buildah on a Debian base that is made here. Needs root."""

import base64
import contextlib
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
from hosts import Program

ROOT = Path(__file__).parents[2]


class Image:
    def __init__(self, folder):
        self._folder = folder
        self._buildah = ["buildah", "--root", folder / "images", "--runroot", folder / "run"]
        self._buildah += ["--storage-driver", "vfs"]

    def build(self):
        """From a wheel, as a release is. tests/paddock has the install that compiles."""
        context = self._folder / "context"
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--wheel-dir", context, ROOT], check=True)
        [wheel] = context.iterdir()
        base = self._run("from", "scratch")
        self._run("add", base, ROOT / "build/tools/debian.tar", "/")
        # The build's pip must trust what this machine trusts.
        self._run("copy", base, ssl.get_default_verify_paths().cafile, "/trusted.pem")
        self._run("config", "--env", "PIP_CERT=/trusted.pem", base)
        self._run("commit", "--rm", base, "base")
        self._run(
            *("bud", "--isolation", "chroot", "--pull-never", "-f", ROOT / "deploy/Dockerfile"),
            *("--build-arg", "BASE=localhost/base", "--build-arg", f"WHEEL={wheel.name}"),
            *("-t", "paddock", context),
        )
        self.config = json.loads(self._run("inspect", "paddock"))["OCIv1"]["config"]
        self._container = self._run(
            "from", f"--security-opt=seccomp={ROOT}/deploy/seccomp.json", "paddock"
        )
        return self

    def start(self, network, arguments, env=None, mounts=None):
        flags = [f"--env={name}={value}" for name, value in (env or {}).items()]
        flags += [f"--volume={source}:{target}" for target, source in (mounts or {}).items()]
        return Container(
            *(*network.prefix, *self._buildah, "run", "--isolation=chroot", "--no-hosts", *flags),
            *(self._container, *self.config["Entrypoint"], *arguments),
        )

    def _run(self, *arguments):
        result = subprocess.run([*self._buildah, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()


class Container(Program):
    @property
    def init(self):
        """What would be its process 1."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        return next(process for process in family if process.name() == "tini")

    def __exit__(self, *details):
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            for child in self.init.children():
                child.kill()
        super().__exit__(*details)


def lay_out(pod, objects, folder):
    """The kubelet's part: returns the environment and the mounts of a pod's container."""
    [container], volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
    data = {(one["kind"], one["metadata"]["name"]): one.get("data") for one in objects}

    def secret(name):
        return {key: base64.b64decode(text).decode() for key, text in data["Secret", name].items()}

    env, mounts = {}, {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = (
            secret(source["name"])[source["key"]] if source else variable["value"]
        )
    for mount in container["volumeMounts"]:
        [volume] = [one for one in volumes if one["name"] == mount["name"]]
        files = data["ConfigMap", volume["configMap"]["name"]] if "configMap" in volume else {}
        if source := volume.get("secret"):
            files = secret(source["secretName"])
            files = {one["path"]: files[one["key"]] for one in source.get("items", [])} or files
        place = folder / pod["metadata"]["name"] / volume["name"]
        place.mkdir(parents=True)
        for name, text in files.items():
            (place / name).write_text(text)
        if not mount.get("readOnly"):
            os.chown(place, pod["spec"]["securityContext"]["runAsUser"], -1)
        mounts[mount["mountPath"]] = place
    return env, mounts
