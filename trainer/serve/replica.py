"""Keeps traffic from a replica until it is shown to be the model that was scored, and records its time."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import ValidationError

from trainer import variables
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput
from trainer.runs import replicas
from trainer.runs.folder import in_parallel, read_json, write_json
from trainer.runs.replicas import ReplicaRecord
from trainer.spec.promoted import MODEL_JSON, Checksum, PromotedModel, digest_in

RECORD_SECONDS = 120  # Each record is a billed write to the bucket.
REPAIR = "promote its run again, and raise the server's `attempt`"


@dataclass
class Replica:
    """The `check` container of one of a server's pods."""

    OPTIONS: ClassVar = {
        **{"name": str, "pin": str, "port": int},
        **dict.fromkeys(("model", "records", "price", "passed"), Path),
    }
    name: str
    pin: str
    port: int
    """The engine's."""
    model: Path
    records: Path
    price: Path
    """The file with its node's price for an hour, which a deploy may change."""
    passed: Path
    """The file whose existence makes the pod ready."""
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _unnoted_since: float | None = None

    def run(self) -> int:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        file = self.records / replicas.REPLICAS / f"{socket.gethostname()}.json"
        record = ReplicaRecord(self.name, self.pin, time.time(), node=os.environ.get(variables.NODE_NAME, ""))
        with suppress(OSError, BadInput):  # A container that is started again goes on counting.
            record = ReplicaRecord.parse(read_json(file)) or record
        threading.Thread(target=self._keep_recording, args=(record, file), daemon=True).start()
        try:
            if not self.passed.exists():
                self._check()
                self._unnoted_since = time.time()
                self._record(record, file)
                self.passed.touch()
            while True:
                signal.pause()
        except BadInput as error:
            print(error, file=sys.stderr)
            return EXIT_BAD_INPUT
        finally:
            self._record(record, file)
            if self.passed.exists():
                self._outlast_engine()
                self._record(record, file)

    def _check(self) -> None:
        require_intact(self.model, self.pin)
        # In a process of its own, so that the libraries' memory is given back.
        command = [sys.executable, "-m", "trainer.serve.check", str(self.model), self.name, str(self.port)]
        if code := subprocess.run(command).returncode:
            raise SystemExit(code if code == EXIT_BAD_INPUT else EXIT_FAILED)

    def _outlast_engine(self) -> None:
        """A pod that is being replaced is billed until its last request is answered."""
        with suppress(OSError):
            while True:
                socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
                time.sleep(1)

    def _keep_recording(self, record: ReplicaRecord, file: Path) -> None:
        while True:
            self._record(record, file)
            time.sleep(RECORD_SECONDS)

    def _record(self, record: ReplicaRecord, file: Path) -> None:
        """Storage that fails takes no replica out of service. The next record makes up for it."""
        with self._lock:
            try:
                price = self.price.read_text()
                record.count(time.time(), float(price) if price else None)
                write_json(file, asdict(record))
                if self._unnoted_since:
                    write_json(
                        self.records / replicas.served_name(digest_in(self.pin), self._unnoted_since), {}
                    )
                    self._unnoted_since = None
            except OSError as error:
                print(f"warning: can't write the replica's records: {error}", file=sys.stderr)


def require_intact(folder: Path, pin: str) -> None:
    """Refuses a folder unless each file that the engine reads is as it was promoted."""
    try:
        model = PromotedModel.model_validate(read_json(folder / MODEL_JSON))
    except ValidationError:
        model = None
    if not model or model.pin != pin:
        raise BadInput(f"the {MODEL_JSON} of {pin} is missing or damaged; {REPAIR}")

    def is_intact(name: str) -> bool:
        return (folder / name).is_file() and Checksum.of(folder / name) == model.files[name]

    damaged = [name for name, intact in in_parallel(is_intact, model.loaded).items() if not intact]
    if damaged:
        raise BadInput(f"{', '.join(damaged[:3])} of {pin} has changed since it was promoted; {REPAIR}")
    if added := [
        f"{model.served}/{file.name}"
        for file in (folder / model.served).glob("[!.]*")
        if file.is_file() and f"{model.served}/{file.name}" not in model.files
    ]:
        raise BadInput(f"{added[0]} has been added to {pin}, and could be loaded with it; remove it")
