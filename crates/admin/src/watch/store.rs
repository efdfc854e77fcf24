//! The files of history and events. Losing one loses no user's data, so a bad one is set aside.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub const HISTORY: &str = "history.json";
pub const EVENTS: &str = "events.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stamped<T> {
    version: u32,
    content: T,
}

pub fn load<T: DeserializeOwned + Default>(dir: &Path, name: &str) -> T {
    let path = dir.join(name);
    match fs::read(&path).map(|bytes| serde_json::from_slice(&bytes)) {
        Ok(Ok(Stamped { version: VERSION, content })) => return content,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        _ => {
            tracing::warn!("{} cannot be read; it is kept as {name}.bad, and begun anew", path.display());
            let _ = fs::rename(&path, dir.join(format!("{name}.bad")));
        }
    }
    T::default()
}

pub fn text(content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Stamped { version: VERSION, content }).expect("its maps have keys of text")
}

pub fn save(dir: &Path, name: &str, text: &[u8]) {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (_turn, draft) = (ONE_AT_A_TIME.lock(), dir.join(format!("{name}.new")));
    let written =
        File::create(&draft).and_then(|mut file| file.write_all(text).and_then(|()| file.sync_data()));
    if let Err(error) = written.and_then(|()| fs::rename(&draft, dir.join(name))) {
        tracing::warn!("cannot write {name} in {}: {error}", dir.display());
    }
}
