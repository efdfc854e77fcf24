//! Serves the dashboard's files. They hold no data, so they need no token.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/dashboard.rs"));
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; form-action 'none'; frame-ancestors 'none'; base-uri 'none'";

/// A debug build reads them from `VARVE_DASHBOARD_DIR` if that is set, so that an edit needs no rebuild.
fn contents(name: &str) -> Option<Vec<u8>> {
    match std::env::var_os("VARVE_DASHBOARD_DIR").filter(|_| cfg!(debug_assertions) && !name.contains('/')) {
        Some(dir) => std::fs::read(std::path::Path::new(&dir).join(name)).ok(),
        None => FILES.iter().find(|(known, _)| *known == name).map(|(_, bytes)| bytes.to_vec()),
    }
}

fn file(name: &str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    contents(name).map_or(StatusCode::NOT_FOUND.into_response(), |bytes| (headers, bytes).into_response())
}

pub(crate) fn router() -> Router {
    let asset = async |Path(name): Path<String>| file(&name);
    Router::new().route("/", get(async || file("index.html"))).route("/assets/{name}", get(asset))
}
