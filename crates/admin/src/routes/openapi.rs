//! Routes that describe themselves. The description comes from the handlers' types, so it cannot drift.

use super::streams::{FRAMES_TYPE, Frames};
use super::{Api, Whose};
use crate::error::ApiError;
use crate::wire;
use axum::extract::{Extension, Path, Query, State};
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodFilter, MethodRouter};
use axum::{Json, Router};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use std::sync::Arc;

/// What an argument or a result adds to the description of an operation.
pub trait Part {
    fn as_argument(_: &mut Value, _: &mut SchemaGenerator) {}
    fn as_result(_: &mut Value, _: &mut SchemaGenerator) {}
}

fn content<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": schemas.subschema_for::<T>()}})
}

fn add_parameter(operation: &mut Value, place: &str, name: &str, schema: &Value) {
    let parameter = json!({"in": place, "name": name, "required": place == "path", "schema": schema});
    operation["parameters"].as_array_mut().expect("it starts as a list").push(parameter);
}

impl<T> Part for State<T> {}
impl<T> Part for Extension<T> {}
impl<T> Part for Path<T> {}

impl Part for Whose {
    fn as_argument(operation: &mut Value, _: &mut SchemaGenerator) {
        add_parameter(operation, "query", "tenant", &json!({"type": "string"}));
    }
}

impl<T: JsonSchema> Part for Query<T> {
    fn as_argument(operation: &mut Value, schemas: &mut SchemaGenerator) {
        for (name, schema) in
            T::json_schema(schemas).to_value()["properties"].as_object().into_iter().flatten()
        {
            add_parameter(operation, "query", name, schema);
        }
    }
}

impl<T: JsonSchema> Part for Json<T> {
    fn as_argument(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["requestBody"] = json!({"required": true, "content": content::<T>(schemas)});
    }

    fn as_result(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["responses"]["2XX"] =
            json!({"description": "It is done.", "content": content::<T>(schemas)});
    }
}

impl Part for Frames {
    fn as_argument(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["requestBody"] = json!({"required": true, "content": {FRAMES_TYPE: {}}});
    }

    fn as_result(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["responses"]["2XX"] =
            json!({"description": "A stream's frames.", "content": {FRAMES_TYPE: {}}});
    }
}

impl<T: Part> Part for (StatusCode, T) {
    fn as_result(operation: &mut Value, schemas: &mut SchemaGenerator) {
        T::as_result(operation, schemas);
    }
}

impl<T: Part> Part for Result<T, ApiError> {
    fn as_result(operation: &mut Value, schemas: &mut SchemaGenerator) {
        T::as_result(operation, schemas);
    }
}

pub trait Described<Arguments> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator);
}

macro_rules! described {
    ($($argument:ident)*) => {
        impl<F: FnOnce($($argument),*) -> R, R: Future<Output: Part>, $($argument: Part),*> Described<($($argument,)*)> for F {
            fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
                $($argument::as_argument(operation, schemas);)*
                R::Output::as_result(operation, schemas);
            }
        }
    };
}

described!(A);
described!(A B);
described!(A B C);
described!(A B C D);

/// A method, its handler's name, and what describes that.
type Operation = (Method, &'static str, fn(&mut Value, &mut SchemaGenerator));

#[derive(Default)]
pub struct Methods(MethodRouter<Arc<Api>>, Vec<Operation>);

macro_rules! methods {
    ($($name:ident $method:ident)*) => {$(
        impl Methods {
            pub fn $name<H: Handler<T, Arc<Api>> + Described<A>, T: 'static, A>(mut self, handler: H) -> Self {
                self.1.push((Method::$method, std::any::type_name::<H>(), H::describe));
                Self(self.0.on(MethodFilter::$method, handler), self.1)
            }
        }

        pub fn $name<H: Handler<T, Arc<Api>> + Described<A>, T: 'static, A>(handler: H) -> Methods {
            Methods::default().$name(handler)
        }
    )*};
}

methods!(get GET post POST put PUT patch PATCH delete DELETE);

#[derive(Default)]
pub struct Routes(Router<Arc<Api>>, Vec<(&'static str, Operation)>);

impl Routes {
    pub fn route(mut self, path: &'static str, Methods(router, operations): Methods) -> Self {
        self.1.extend(operations.into_iter().map(|operation| (path, operation)));
        Self(self.0.route(path, router), self.1)
    }

    pub fn with_description(self) -> Router<Arc<Api>> {
        let operations = Arc::new(self.1);
        self.0.route("/openapi.json", axum::routing::get(async move || Json(document(&operations))))
    }
}

fn document(operations: &[(&str, Operation)]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    for (path, (method, handler, describe)) in operations {
        let name = handler.rsplit("routes::").next().unwrap_or(handler).replace("::", "_");
        let failure =
            json!({"description": "It has failed.", "content": content::<wire::Failure>(&mut schemas)});
        let mut operation = json!({"operationId": name, "parameters": [], "responses": {"default": failure}});
        for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
            add_parameter(&mut operation, "path", name, &json!({"type": "string"}));
        }
        describe(&mut operation, &mut schemas);
        paths[path][method.as_str().to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Varve's admin API", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": wire::PREFIX}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas.take_definitions(true), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}
