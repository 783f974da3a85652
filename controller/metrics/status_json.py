"""The one JSON form of a server's status, for GET /status and `paddock status --json`."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from paddock.proto import inference_pb2 as api


def status_json(status: api.StatusResponse) -> dict[str, Any]:
    fields = MessageToDict(
        status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    # Protobuf's JSON has 64-bit numbers as strings.
    for worker in fields["workers"]:
        for name in ("generated_tokens", "prompt_tokens", "cached_tokens", "restored_tokens"):
            worker[name] = int(worker[name])
        for share in worker["resident_memory"]:
            share["bytes"] = int(share["bytes"])
    for node in (node for host in fields["hosts"] for node in host["nodes"]):
        node["total_bytes"] = int(node["total_bytes"])
    return fields
