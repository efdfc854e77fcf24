"""An export, in the words that os-brick takes."""

from .api import Json


def _portals(export: Json, multipath: bool) -> list[str]:
    """A host with one path gets an address that fails over, if there is one."""
    portals: list[str] = export["portals"]
    return portals if multipath else export["floating_portals"] or portals


def iscsi(export: Json, multipath: bool, chap: Json | None) -> Json:
    portals = _portals(export, multipath)
    data = {
        "target_discovered": False,
        "target_iqn": export["target"],
        "target_portal": portals[0],
        "target_lun": 0,
        "target_iqns": [export["target"]] * len(portals),
        "target_portals": portals,
        "target_luns": [0] * len(portals),
        "discard": True,
    }
    if chap:
        data |= {"auth_method": "CHAP", "auth_username": chap["user"], "auth_password": chap["secret"]}
    return {"driver_volume_type": "iscsi", "data": data}


def nvme(export: Json, multipath: bool, host: str) -> Json:
    places = [portal.rsplit(":", 1) for portal in _portals(export, multipath)]
    data = {
        "target_nqn": export["target"],
        "host_nqn": host,
        "portals": [(address.strip("[]"), port, "tcp") for address, port in places],
        "volume_nguid": export["nguid"],
        "ns_id": "1",
        "discard": True,
    }
    return {"driver_volume_type": "nvmeof", "data": data}
