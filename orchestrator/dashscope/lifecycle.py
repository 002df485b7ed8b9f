"""The steps of `rollout dashscope` that call the service, through its SDK."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.dashscope import datasets, package, state
from orchestrator.dashscope.jobfile import JobFile, JobFunction
from orchestrator.dashscope.masking import hide_variables
from orchestrator.dashscope.sdk import Failed, Sdk, doing, job_of, output_of, root_cause
from orchestrator.errors import ConfigError
from orchestrator.util.secrets import Secrets

_STATUS = {0: "initialised", 1: "deploying", 2: "active"}


class Lifecycle:
    """Registers, loads, uploads and submits one job file.

    Each id is saved as soon as it is given, and used again only while what it stands for has not changed.
    """

    def __init__(self, path: Path, job: JobFile, secrets: Secrets, say: Callable[[str, str], None]) -> None:
        self.job = job
        self.secrets = secrets
        self.say = say
        self._path = path.absolute()
        self._state = state.read(state.path_for(path))
        for function in job.functions:
            secrets.hide(function.instance_token or "")
            hide_variables(secrets, function.runtime.env)
        self.sdk = Sdk(secrets)
        with doing(f"read {path} with the SDK"):
            self._tuning = self.sdk.client.init(str(path)).tuning
        self._components: dict[str, Any] = {}
        for function, component in zip(job.functions, self._tuning.functions, strict=True):
            component.name = function.name
            # The SDK pairs functions with runtimes by position, so one without would take its neighbour's.
            component.runtime = component.runtime or self.sdk.rl.FunctionComponentRuntime()
            self._components[function.name] = component

    async def register(self) -> None:
        packages = {f.name: self._package(f) for f in self.job.functions if not f.entity_id}
        for function in self.job.functions:
            if function.type == "reward" and not function.entity_id:
                with doing(f"read the class of {function.name}"):
                    _check_sub_rewards(function)
        for function in self.job.functions:
            if function.entity_id:
                self.say(function.name, f"{function.entity_id}, as the job file says")
                continue
            with doing(f"register {function.name}"), contextlib.chdir(function.fcmodel.zipdir):
                await self._register(function, *packages[function.name])

    async def load(self) -> None:
        await self.register()
        for function in self.job.functions:
            with doing(f"load {function.name}"):
                await self._load(function)
        self.say("Next", "Instances run until `rollout dashscope unload`. Try them with `verify`.")

    async def unload(self) -> None:
        if not self._state.instances:
            self.say("Instances", "none was loaded for this job file")
        for name in list(self._state.instances):
            with doing(f"unload {name}"):
                await self._unload(name)

    async def upload(self) -> None:
        pairs = [
            (given.file_name, dataset)
            for given, dataset in zip(self.job.datasets, self._tuning.datasets, strict=True)
            if given.data_source_type == "file_id" and given.type != "testing"
        ]
        files = [file for file, dataset in pairs if file and (file.exists() or not dataset.file_id)]
        rows = {file: datasets.check_rows([file]) for file in files}
        if not rows:
            self.say("Datasets", "none needs uploading")
        for file, dataset in pairs:
            if file is not None and file in rows:
                with doing(f"upload {file.name}"):
                    await self._upload(file, dataset, rows[file])

    async def submit(self) -> None:
        if not self.job.model.name or not any(dataset.type == "training" for dataset in self.job.datasets):
            raise ConfigError("a job needs a model.name and a training dataset before it can be submitted")
        await self.upload()
        await self.register()
        self._save()  # find out now if the job's id could not be kept
        with doing("submit the job"):
            job = job_of(await asyncio.to_thread(self.sdk.client.submit_job))
        self.say("Job", f"{job.job_id}, {getattr(job, 'status', 'submitted')}")
        self._state.jobs.append(job.job_id)
        self._save()

    async def status(self) -> None:
        """Shows all that it can, and raises the first failure afterwards."""
        failures = []
        for function in self.job.functions:
            known = self._state.functions.get(function.name)
            words = [function.entity_id or (known.entity_id if known else "not registered")]
            if known and not function.entity_id and known.fingerprint != self._package(function)[1]:
                words.append("changed since")
            if instance_id := self.instance_id(function):
                try:
                    status = (await self._query(instance_id)).get("status")
                    words.append(f"instance {instance_id} {_STATUS.get(status, status)}")
                except Failed as failure:
                    failures.append(failure)
            self.say(function.name, ", ".join(words))
        for name in sorted(self._state.instances.keys() - self._components.keys()):
            self.say(name, f"instance {self._state.instances[name].instance_id}, of a function that is gone")
        for name, upload in self._state.datasets.items():
            self.say(name, upload.file_id)
        for job_id in self._state.jobs:
            try:
                with doing(f"ask about the job {job_id}"):
                    job = job_of(await asyncio.to_thread(self.sdk.client.get, job_id))
                self.say("Job", f"{job_id}, {getattr(job, 'status', 'no status')}")
            except Failed as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    def instance_id(self, function: JobFunction) -> str | None:
        loaded = self._state.instances.get(function.name)
        return function.instance_id or (loaded.instance_id if loaded else None)

    async def address(self, function: JobFunction) -> tuple[str, str]:
        if function.instance_url and function.instance_token:
            return function.instance_url.rstrip("/"), function.instance_token
        if (instance_id := self.instance_id(function)) is None:
            raise ConfigError(f"{function.name} has no instance. Start one with `rollout dashscope load`.")
        found = await self._query(instance_id)
        url = function.instance_url or found.get("trigger_url")
        token = function.instance_token or found.get("trigger_token")
        if not (url and token):
            raise Failed(f"the instance of {function.name} has no URL or token yet. See `status`.")
        return url.rstrip("/"), token

    def _package(self, function: JobFunction) -> tuple[list[Path], str]:
        """The files to upload, and a fingerprint that changes with them."""
        code, given = function.fcmodel, self._components[function.name].fcmodel
        if code.target is None:
            raise ConfigError(f"the function {function.name} needs an fcmodel.classpath or an entity_id")
        patterns = [pattern.strip() for pattern in self.sdk.rl.FC_ZIP_EXCLUDE_PATTERNS.split(",")]
        files = list(package.members(code.zipdir, [*filter(None, patterns), f"*{state.SUFFIX}"]))
        source = code.target.rpartition(".")[0].replace(".", "/") + ".py"
        layer_file = self.sdk.rl.FC_LAYER_USED and "requirements.txt"
        for needed in filter(None, (source, given.requirements_path, layer_file)):
            if Path(os.path.normpath(needed)) not in files:
                path = code.zipdir / needed
                why = "FC_ZIP_EXCLUDE_PATTERNS leaves it out" if path.exists() else "it is missing"
                raise ConfigError(f"the function {function.name} needs {path}, and {why}")
        # A new learning rate is no reason to upload the code again.
        content = [code.zipdir / file for file in files if code.zipdir / file != self._path]
        words = [*self.sdk.account, function.type, code.target, given.requirements_path, *files]
        return files, package.fingerprint(words, [*content, *code.extra_files])

    async def _register(self, function: JobFunction, files: list[Path], fingerprint: str) -> None:
        name, component = function.name, self._components[function.name]
        known = self._state.functions.get(name)
        if known is not None and known.fingerprint == fingerprint:
            component.entity_id = known.entity_id
            component.runtime.layer_code = known.layer_code or component.runtime.layer_code
            if function.type == "reward" and not component.reward_metric_weight:  # as registering would
                component.reward_metric_weight = component.fcmodel.get_sub_function_weights()
            _drop_aggregators(function, component)
            self.say(name, f"{known.entity_id}, registered earlier")
            return
        with tempfile.TemporaryDirectory(prefix="rollout-package-") as staged:
            package.link(function.fcmodel.zipdir, files, Path(staged))
            component.fcmodel.zipdir = staged
            component.fcmodel.extra_files = [str(file) for file in function.fcmodel.extra_files]
            output_of(await component.register())
        _drop_aggregators(function, component)
        self.say(name, f"{component.entity_id}, registered")
        registration = state.Registration(component.entity_id, component.runtime.layer_code, fingerprint)
        self._state.functions[name] = registration
        self._save()

    async def _load(self, function: JobFunction) -> None:
        name, component = function.name, self._components[function.name]
        if function.instance_id:
            self.say(name, f"instance {function.instance_id}, as the job file says")
            return
        fingerprint = package.fingerprint([*self.sdk.account, component.entity_id, component.runtime], [])
        if (known := self._state.instances.get(name)) is not None:
            unchanged = known.fingerprint == fingerprint
            if unchanged and (await self._query(known.instance_id)).get("status") in _STATUS:
                self.say(name, f"instance {known.instance_id}, loaded earlier")
                return
            await self._unload(name)
        try:
            response = await component.load(warmup=True)
        finally:
            self.secrets.hide(component.instance_token or "")
            if component.instance_id:  # it exists, healthy or not
                self._state.instances[name] = state.Loaded(component.instance_id, "")
                self._save()
        output_of(response)
        self.say(name, f"instance {component.instance_id}, healthy")
        self._state.instances[name].fingerprint = fingerprint
        self._save()

    async def _unload(self, name: str) -> None:
        instance_id = self._state.instances[name].instance_id
        try:
            await self.sdk.client.delete_function_instance(instance_id)
        except Exception as error:
            advice = f"If {instance_id} is already gone, remove it from {state.path_for(self._path).name}"
            raise Failed(f"{root_cause(error)}. {advice}") from None
        self.say(name, f"instance {instance_id}, deleted")
        del self._state.instances[name]
        self._save()

    async def _upload(self, file: Path, dataset: Any, rows: int) -> None:
        name, fingerprint = dataset.file_name, package.fingerprint(self.sdk.account, [file])
        known = self._state.datasets.get(name)
        if known is not None and known.fingerprint == fingerprint:
            dataset.file_id = known.file_id
            self.say(name, f"{known.file_id}, uploaded earlier")
            return
        sent = dataset.model_copy(update={"file_name": str(file), "file_id": None})
        if not (file_id := await sent.upload_dataset()):
            raise Failed("the reply has no file_id")
        dataset.file_id = file_id
        self.say(name, f"{file_id}, {rows:,} rows uploaded")
        self._state.datasets[name] = state.Upload(file_id, fingerprint)
        self._save()

    async def _query(self, instance_id: str) -> Any:
        with doing(f"ask about the instance {instance_id}"):
            found = output_of(await self.sdk.rl.AgenticRLFunctionComponent.query(instance_id))["output"]
        self.secrets.hide(str(found.get("trigger_token") or ""))
        return found

    def _save(self) -> None:
        state.write(state.path_for(self._path), self._state)


def _check_sub_rewards(function: JobFunction) -> None:
    code = function.fcmodel
    if code.target and package.hides_failed_sub_rewards(code.zipdir, code.target):
        raise ConfigError(
            f"{code.target} has sub-rewards and no @aggregate_func, so in the cloud a sub-reward that fails "
            "would count as 0. Add one that returns a failed output, as in configs/dashscope-local."
        )


def _drop_aggregators(function: JobFunction, component: Any) -> None:
    """Where the job gives no weights, the SDK takes an `@aggregate_func` for a sub-reward of weight 1."""
    code = function.fcmodel
    if code.target and component.reward_metric_weight and not function.reward_metric_weight:
        for name in package.aggregators(code.zipdir, code.target):
            component.reward_metric_weight.pop(name, None)
