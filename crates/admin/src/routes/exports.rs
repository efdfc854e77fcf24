use super::{Answer, Api, Shared};
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_fabric::names;
use varve_volume::reservations::Mode;
use varve_volume::{Credential, Edit, ExportChange, Profile, Protocol};

fn describe(api: &Api, profile: &Profile, protocol: Protocol) -> Option<wire::VolumeExport> {
    let (export, cluster) = (profile.settings.export(protocol)?.clone(), api.site.cluster());
    let (target, all) = (names::target(protocol, cluster, &profile.name), api.site.portals(protocol));
    let of_kind = |floats| {
        all.iter().filter(|portal| portal.is_floating == floats).map(|portal| portal.address).collect()
    };
    let url = all.first().map(|portal| match protocol {
        Protocol::Iscsi => format!("iscsi://{}/{target}/0", portal.address),
        Protocol::Nvme => format!("nvme+tcp://{}/{target}", portal.address),
    });
    let (wwn, user) =
        (names::world_wide(cluster, profile.identity), |credential: Credential| credential.user);
    Some(wire::VolumeExport {
        volume: profile.name.clone(),
        protocol,
        target,
        portals: of_kind(false),
        floating_portals: of_kind(true),
        url,
        sector_bytes: profile.sector_bytes,
        wwn: format!("{wwn:016x}"),
        nguid: format!("{:032x}", names::guid(cluster, profile.identity)),
        allow: profile.allow.clone(),
        any_initiator: export.any_initiator,
        initiators: export.initiators,
        chap_user: export.chap.map(user),
        mutual_chap_user: export.mutual_chap.map(user),
    })
}

async fn listed(api: &Api, name: &str, edit: Option<Edit>) -> Answer<wire::VolumeExports> {
    let profile = api.node.configure_volume(name, edit).await?;
    let exports = [Protocol::Iscsi, Protocol::Nvme]
        .into_iter()
        .filter_map(|protocol| describe(api, &profile, protocol));
    Ok(Json(wire::VolumeExports { exports: exports.collect() }))
}

pub async fn list(State(api): Shared, Path(name): Path<String>) -> Answer<wire::VolumeExports> {
    listed(&api, &name, None).await
}

pub async fn export(
    State(api): Shared,
    Path((name, protocol)): Path<(String, Protocol)>,
    Json(change): Json<ExportChange>,
) -> Answer<wire::VolumeExport> {
    if api.site.portals(protocol).is_empty() {
        let flag = if protocol == Protocol::Iscsi { "--iscsi-port 3260" } else { "--nvme-port 4420" };
        let message = format!("{protocol} is off; restart the node with {flag}");
        return Err(varve_node::Error::new(varve_node::ErrorKind::Conflict, message).into());
    }
    let profile = api.node.configure_volume(&name, Some(Edit::Export(protocol, change))).await?;
    Ok(Json(describe(&api, &profile, protocol).expect("it has just been exported")))
}

pub async fn unexport(
    State(api): Shared,
    Path((name, protocol)): Path<(String, Protocol)>,
) -> Answer<wire::VolumeExports> {
    listed(&api, &name, Some(Edit::Unexport(protocol))).await
}

async fn reserved(api: &Api, name: &str, edit: Option<Edit>) -> Answer<wire::Reservations> {
    let state = api.node.configure_volume(name, edit).await?.settings.reservations;
    let mode = state.held_mode().map(|mode| match mode {
        Mode::WriteExclusive => "write-exclusive",
        Mode::ExclusiveAccess => "exclusive-access",
        Mode::WriteExclusiveRegistrantsOnly => "write-exclusive-registrants-only",
        Mode::ExclusiveAccessRegistrantsOnly => "exclusive-access-registrants-only",
        Mode::WriteExclusiveAllRegistrants => "write-exclusive-all-registrants",
        Mode::ExclusiveAccessAllRegistrants => "exclusive-access-all-registrants",
    });
    let registrants = state.registrations.iter().map(|found| wire::Registrant {
        initiator: found.nexus.clone(),
        key: format!("{:016x}", found.key),
        holds: state.is_held_by(&found.nexus),
    });
    Ok(Json(wire::Reservations {
        generation: state.generation,
        mode: mode.map(str::to_owned),
        registrants: registrants.collect(),
        reserved_by: state.lock.map(|lock| lock.nexus),
    }))
}

pub async fn reservations(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Reservations> {
    reserved(&api, &name, None).await
}

pub async fn clear_reservations(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Reservations> {
    reserved(&api, &name, Some(Edit::ClearReservations)).await
}
