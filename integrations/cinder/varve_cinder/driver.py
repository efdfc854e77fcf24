"""A Cinder volume is a Varve volume of the same name, and so is a snapshot.

Invariant: an export admits only the names of the hosts to which its volume is attached.
"""

import secrets
from typing import Any

from cinder import coordination, exception
from cinder.common import constants
from cinder.volume import configuration, driver
from oslo_config import cfg

from . import attach
from .api import Api, ApiError, Json, route

GIB = 1 << 30

OPTIONS = [
    cfg.URIOpt(
        "varve_url", default="http://127.0.0.1:9400", schemes=["http", "https"], help="The admin API."
    ),
    cfg.StrOpt("varve_token", secret=True, help="A cluster-admin's token, from `varve token create`."),
    cfg.StrOpt("varve_pool", default="default", help="The pool that holds the volumes."),
    cfg.StrOpt("varve_tenant", default="default", help="The tenant that owns the volumes."),
    cfg.StrOpt("varve_protocol", default="iscsi", choices=["iscsi", "nvme"], help="How hosts attach."),
    cfg.ListOpt(
        "varve_networks", default=[], help="Where hosts connect from, if not the address they report."
    ),
]
cfg.CONF.register_opts(OPTIONS, group=configuration.SHARED_CONF_GROUP)


class VarveDriver(driver.VolumeDriver):
    VERSION = "0.1.0"
    SUPPORTS_ACTIVE_ACTIVE = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.configuration.append_config_values(OPTIONS)
        settings = self.configuration
        self._api = Api(settings.varve_url, settings.varve_token, settings.driver_ssl_cert_path)
        self._protocol: str = self.configuration.varve_protocol
        self._name_key = "initiator" if self._protocol == "iscsi" else "nqn"

    @classmethod
    def get_driver_options(cls) -> list[Any]:
        shared = [
            "driver_ssl_cert_path",
            "use_chap_auth",
            "reserved_percentage",
            "max_over_subscription_ratio",
        ]
        return [*OPTIONS, *cls._get_oslo_driver_opts(*shared)]

    def _call(self, method: str, path: str, body: Json | None = None, unless: str = "") -> Json:
        try:
            return self._api.call(method, path, body, unless)
        except ApiError as error:
            raise exception.VolumeBackendAPIException(data=str(error)) from error

    def check_for_setup_error(self) -> None:
        if not self.configuration.varve_token:
            raise exception.InvalidInput(reason="varve_token is not set; `varve token create` makes one")
        self._call("GET", route("pools", self.configuration.varve_pool))
        self._call("GET", route("tenants", self.configuration.varve_tenant))

    def _update_volume_stats(self) -> None:
        settings = self.configuration
        pool = self._call("GET", route("pools", settings.varve_pool))
        volumes = [
            found for found in self._call("GET", "/volumes")["volumes"] if found["pool"] == pool["name"]
        ]
        self._stats = {
            "volume_backend_name": settings.safe_get("volume_backend_name") or "varve",
            "vendor_name": "Varve",
            "driver_version": self.VERSION,
            "storage_protocol": constants.ISCSI if self._protocol == "iscsi" else constants.NVMEOF_TCP,
            "total_capacity_gb": round(pool["nominal_bytes"] / GIB, 2),
            "free_capacity_gb": round(pool["available_bytes"] / GIB, 2),
            "provisioned_capacity_gb": round(sum(found["size_bytes"] for found in volumes) / GIB, 2),
            "total_volumes": len(volumes),
            "reserved_percentage": settings.reserved_percentage,
            "max_over_subscription_ratio": settings.max_over_subscription_ratio,
            "thin_provisioning_support": True,
            "thick_provisioning_support": False,
            "sparse_copy_volume": True,
            "multiattach": True,
            "online_extend_support": True,
        }

    def create_volume(self, volume: Any) -> None:
        place = {"pool": self.configuration.varve_pool, "tenant": self.configuration.varve_tenant}
        self._call("POST", "/volumes", {"name": volume.name, "size_bytes": volume.size * GIB} | place)

    def delete_volume(self, volume: Any) -> None:
        try:
            # Cinder has deleted its own snapshots. A clone that was cut short may have left one.
            self._api.call(
                "DELETE", route("volumes", volume.name) + "?with_snapshots=true", unless="not_found"
            )
        except ApiError as error:
            if error.code == "conflict":
                raise exception.VolumeIsBusy(volume_name=volume.name) from error
            raise exception.VolumeBackendAPIException(data=str(error)) from error

    def extend_volume(self, volume: Any, new_size: int) -> None:
        self._call("POST", route("volumes", volume.name, "grow"), {"size_bytes": new_size * GIB})

    def create_snapshot(self, snapshot: Any) -> None:
        self._call("POST", route("datasets", snapshot.volume.name, "snapshots"), {"name": snapshot.name})

    def delete_snapshot(self, snapshot: Any) -> None:
        self._call(
            "DELETE", route("datasets", snapshot.volume.name, "snapshots", snapshot.name), unless="not_found"
        )

    def snapshot_revert_use_temp_snapshot(self) -> bool:
        return False

    def revert_to_snapshot(self, context: Any, volume: Any, snapshot: Any) -> None:
        self._call("POST", route("datasets", volume.name, "rollback"), {"snapshot": snapshot.name})
        self.extend_volume(volume, volume.size)

    def _clone(self, volume: Any, source: str, snapshot: str) -> None:
        self._call("POST", route("datasets", source, "snapshots", snapshot, "clones"), {"name": volume.name})
        self.extend_volume(volume, volume.size)

    def create_volume_from_snapshot(self, volume: Any, snapshot: Any) -> None:
        self._clone(volume, snapshot.volume.name, snapshot.name)

    def create_cloned_volume(self, volume: Any, src_vref: Any) -> None:
        snapshot = f"clone-{volume.id}"
        self._call("POST", route("datasets", src_vref.name, "snapshots"), {"name": snapshot})
        try:
            self._clone(volume, src_vref.name, snapshot)
        finally:
            self._call("DELETE", route("datasets", src_vref.name, "snapshots", snapshot), unless="not_found")

    def ensure_export(self, context: Any, volume: Any) -> None:
        """Varve keeps its exports itself."""

    def create_export(self, context: Any, volume: Any, connector: Json) -> Json:
        if self._protocol == "iscsi" and self.configuration.use_chap_auth and not volume.provider_auth:
            return {"provider_auth": f"CHAP {volume.name} {secrets.token_hex(16)}"}
        return {}

    def remove_export(self, context: Any, volume: Any) -> None:
        """The export ends with its last attachment."""

    def validate_connector(self, connector: Json) -> None:
        for key in [self._name_key, *([] if self.configuration.varve_networks else ["ip"])]:
            if not connector.get(key):
                raise exception.InvalidConnectorException(missing=key)

    @coordination.synchronized("varve-{volume.id}")
    def initialize_connection(self, volume: Any, connector: Json) -> Json:
        self.validate_connector(connector)
        name, multipath = connector[self._name_key], bool(connector.get("multipath"))
        chap = None
        if volume.provider_auth and self._protocol == "iscsi":
            _, user, secret = volume.provider_auth.split()
            chap = {"user": user, "secret": secret}
        change = {"add_initiators": [name], "any_initiator": False, "chap": chap}
        export = self._call("PATCH", route("volumes", volume.name, "exports", self._protocol), change)
        networks = self.configuration.varve_networks or [connector["ip"]]
        self._call("PATCH", route("volumes", volume.name, "allow"), {"add": networks})
        if self._protocol == "iscsi":
            return attach.iscsi(export, multipath, chap)
        return attach.nvme(export, bool(connector.get("nvme_native_multipath")), name)

    @coordination.synchronized("varve-{volume.id}")
    def terminate_connection(self, volume: Any, connector: Json | None, **kwargs: Any) -> bool:
        """Without a connector, it ends every attachment. Returns whether the export lives on."""
        path = route("volumes", volume.name, "exports", self._protocol)
        if connector is not None:
            name = connector.get(self._name_key, "")
            # Two instances on one host share its login.
            if (
                sum((found.connector or {}).get(self._name_key) == name for found in volume.volume_attachment)
                > 1
            ):
                return True
            change = {"remove_initiators": [name], "any_initiator": False}
            if self._call("PATCH", path, change, unless="not_found").get("initiators"):
                return True
        self._call("DELETE", path, unless="not_found")
        self._call("PUT", route("volumes", volume.name, "allow"), {"allow": []}, unless="not_found")
        return False
