from pathlib import Path

from substrate.storage import keys

ROOT = Path(keys.__file__).parents[2]


def test_keys_keep_their_stored_names():
    names = {name: key for name, key in vars(keys).items() if name.isupper() and name[0] != "_"}
    assert names == {
        "KEY_PREFIX": "{ax}:",
        "ALL_RECORDS": "{ax}:*",
        "VERSION": "{ax}:version",
        "TABLES": {"template": "{ax}:templates", "token": "{ax}:tokens", "secret": "{ax}:secrets"}
        | {"image": "{ax}:images", "build-step": "{ax}:build-steps", "quota": "{ax}:quotas"},
        "STORE_STATE": "{ax}:store:state",
        "STORE_WRITERS": "{ax}:store:writers",
        "STORE_SNAPSHOTS": "{ax}:store:snapshots",
        "STORE_PACKS": "{ax}:store:packs",
        "STORE_CONDEMNED": "{ax}:store:condemned",
        "STORE_SPARSE": "{ax}:store:sparse",
        "API_CLOCK": "{ax}:api:clock",
        "API_CHANGES": "{ax}:api:changes",
        "API_WORK": "{ax}:api:work",
        "API_LATER": "{ax}:api:later",
        "API_ATTEMPTS": "{ax}:api:attempts",
        "API_CONTROLLERS": "{ax}:api:controllers",
        "API_LOCKS": "{ax}:api:locks",
        "LAST_COLLECTION": "{ax}:last-collection",
        "RUNSC_BUILDS": "{ax}:runsc-builds",
        "CPU_FEATURES": "{ax}:cpu-features",
        "USAGE": "{ax}:usage",
        "USAGE_STATE": "{ax}:usage-state",
        "TOKEN_ACCOUNTS": "{ax}:token-accounts",
        "TOKEN_MEMBERS": "{ax}:token-members",
        "MODEL_CALLS": "{ax}:model-calls",
        "KEPT_CALLS": "{ax}:kept-calls",
        "PROXY_KEPT_CALLS": "{ax}:proxy-kept-calls",
        "TRACES_WITH_PEERS": "{ax}-traces-with-peers",
        "API_TIMERS": "{ax}:api:timers",
        "ATESPACE_TOKENS": "{ax}:atespace-tokens",
        "TOKEN_TOTALS": "{ax}:token-totals",
        "TRACE_HEADS": "{ax}:traces:heads",
        "TRACE_NAMES": "{ax}:traces:names",
        "TRACES_UNSAVED": "{ax}:traces:unsaved",
        "TRACE_STATE": "{ax}:traces:state",
        "TRACE_BACKUPS": "{ax}:traces:backups",
        "BACKUPS": "{ax}:backups",
        "LOST_WRITES": "{ax}-lost-writes",
        "PEER_HUB": "{ax}-peer-hub",
        "PEERS": "{ax}-peers",
        "REACHED_EPOCHS": "{ax}-reached-epochs",
    }
    assert keys.api_record("task", "team", "a") == "{ax}:api:task/team/a"
    assert keys.api_index("task", "team") == "{ax}:api:index:task:team"
    assert keys.api_lineage("team", "1f") == "{ax}:api:lineage/team/1f"
    assert keys.backup_pins("b") == "{ax}:backups:b"
    assert keys.write_count("c") == "{ax}-writes:c"


def test_only_one_source_file_spells_the_prefix():
    packages = ("ax_api", "substrate", "scheduler", "snapshot")
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    assert [file.parent for file in files if "{ax}" in file.read_text()] == [ROOT / "scheduler/records"]
