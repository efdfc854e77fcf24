use super::{Answer, Api, Created, Shared, created};
use crate::{copies, wire};
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{CopyStep, NewImport};

async fn state(api: &Api, name: String) -> Answer<wire::ImportState> {
    let import = copies::import(&api.node, &api.node.alter(&name, CopyStep::Look).await?);
    Ok(Json(wire::ImportState { name, import }))
}

pub async fn list(State(api): Shared) -> Answer<wire::Imports> {
    let imports =
        api.node.copies(false).await?.iter().filter_map(|found| copies::import(&api.node, found)).collect();
    Ok(Json(wire::Imports { imports }))
}

pub async fn begin(State(api): Shared, Json(new): Json<NewImport>) -> Created<wire::Dataset> {
    created(api.dataset(api.node.import_volume(new).await?))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::ImportState> {
    api.node.amend_import(&name, None, None).await?;
    state(&api, name).await
}

pub async fn edit(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditImport>,
) -> Answer<wire::ImportState> {
    api.node.amend_import(&name, edit.source, edit.bytes_per_second).await?;
    state(&api, name).await
}
