"""Submit a one-GPU job over the bus, and print its events until it has finished.

allot bus credentials --file me.creds -o json > bus.json
python3 submit.py bus.json hello echo hello
"""

import asyncio
import json
import secrets
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import nats
from nats.aio.client import Client

Json = dict[str, Any]
ENDINGS = {"workload-completed": 0, "workload-failed": 1, "workload-deleted": 1}


def command_id() -> str:
    """A UUIDv7: the time in milliseconds, the version and variant bits, and randomness."""
    milliseconds = time.time_ns() // 1_000_000
    return str(uuid.UUID(int=milliseconds << 80 | 7 << 76 | 2 << 62 | secrets.randbits(62)))


async def request(bus: Client, subject: str, body: Json) -> Json:
    reply: Json = json.loads((await bus.request(subject, json.dumps(body).encode(), timeout=10)).data)
    if "refusal" in reply:
        raise SystemExit(f"{reply['refusal']['code']}: {reply['refusal']['message']}")
    return reply


async def main(access: Json, name: str, command: list[str]) -> int:
    bus = await nats.connect(access["servers"], user_credentials=access["file"], inbox_prefix=access["inboxPrefix"])
    async with bus:
        spec = {"command": command, "compute": {"gpuDevicesRequest": 1}}
        submit = {"submitWorkload": {"name": name, "project": "default", "spec": spec}}
        reply = await request(bus, access["commandSubject"], {"id": command_id(), "actions": [submit]})

        since = {"position": reply["position"]}
        history = {"entityType": "workload", "entityName": name, "project": "default", "since": since, "follow": True}
        query: Json = {"question": {"history": history}}
        while True:
            answer = await request(bus, access["querySubject"], query)
            for entry in answer.get("history", []):
                print(entry["position"], entry["type"], entry["message"])
                if entry["type"] in ENDINGS:
                    return ENDINGS[entry["type"]]
            query["page"] = answer["nextPage"]


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    sys.exit(asyncio.run(main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], sys.argv[3:])))
