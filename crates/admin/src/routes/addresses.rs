use super::{Answer, Api, Created, Shared, created};
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use std::net::IpAddr;
use varve_node::AddressInfo;

fn all(api: &Api) -> Json<wire::Addresses> {
    Json(wire::Addresses { addresses: api.node.addresses(), dns_name: api.node.dns_name() })
}

pub async fn list(State(api): Shared) -> Json<wire::Addresses> {
    all(&api)
}

pub async fn add(State(api): Shared, Json(new): Json<wire::NewAddress>) -> Created<AddressInfo> {
    created(api.node.add_address(&new.network, &new.interface).await?)
}

pub async fn remove(State(api): Shared, Path(ip): Path<IpAddr>) -> Answer<wire::Deleted> {
    api.node.remove_address(ip).await?;
    Ok(Json(wire::Deleted { deleted: ip.to_string() }))
}

pub async fn relocate(
    State(api): Shared,
    Path(ip): Path<IpAddr>,
    Json(to): Json<wire::MoveAddress>,
) -> Answer<AddressInfo> {
    Ok(Json(api.node.move_address(ip, to.node).await?))
}

pub async fn set_name(State(api): Shared, Json(to): Json<wire::DnsName>) -> Answer<wire::Addresses> {
    api.node.set_dns_name(to.name.as_deref()).await?;
    Ok(all(&api))
}
