//! `job.secret`: finds and reads a role's file under `--secrets`. Nothing is cached, so a new value applies immediately.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::postgres::config::settings::Settings;
use crate::script_runtime::limits::format_size;

const MAX_SECRET_BYTES: u64 = 64 << 10;

pub struct SecretStore {
    pub directory: Option<PathBuf>,
    /// The daemon's connection settings. The daemon's role also owns the top-level files of `directory`.
    pub admin_settings: Settings,
}

impl SecretStore {
    /// Returns the secret `name` of `role`. An error is addressed to the script's author, and reveals only relative paths.
    pub(super) async fn read_secret(&self, role: &str, name: &str) -> Result<String, String> {
        let directory =
            self.directory.clone().ok_or("there are no secrets: the daemon was started without --secrets")?;
        let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !has_valid_characters || !(1..=128).contains(&name.len()) || name.starts_with('.') {
            return Err("a secret's name has 1 to 128 letters, digits, '.', '_' or '-', and no dot at its start".into());
        } else if role.starts_with('.') || role.contains('/') {
            return Err(format!("role {role:?} can have no secrets, since its name is not a valid directory name"));
        }
        // systemd's credentials have no subdirectories. `name` cannot contain @, so `name@role` is unique to one role.
        let mut candidate_paths = vec![PathBuf::from(role).join(name), format!("{name}@{role}").into()];
        candidate_paths.extend((role == self.admin_settings.user()).then(|| name.into()));
        let not_found_message =
            format!("role {role:?} has no secret {name:?}: put it in {role}/{name} under --secrets");

        let find_secret = move || {
            for relative_path in candidate_paths {
                match read_secret_file(&directory.join(&relative_path)) {
                    Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {}
                    result => {
                        return result
                            .map_err(|error| format!("cannot use the secret {}: {error}", relative_path.display()));
                    }
                }
            }
            Err(not_found_message)
        };
        tokio::task::spawn_blocking(find_secret).await.map_err(|error| error.to_string())?
    }
}

/// Reads `path`. Follows symlinks, which Kubernetes creates, unless the target is outside the directory of `path`.
fn read_secret_file(path: &Path) -> io::Result<String> {
    let target_path = path.canonicalize()?;
    if !target_path.starts_with(path.with_file_name(".").canonicalize()?) {
        return Err(io::Error::other("the file is a symlink to a target outside its directory"));
    }
    let metadata = target_path.metadata()?;
    if !metadata.is_file() {
        return Err(ErrorKind::NotFound.into());
    } else if metadata.len() > MAX_SECRET_BYTES {
        return Err(io::Error::other(format!("the file is larger than {}", format_size(MAX_SECRET_BYTES))));
    }
    let text = String::from_utf8(std::fs::read(target_path)?).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| io::Error::other("the file is not UTF-8 text; store a binary key as base64"))?;
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        value if value.trim().is_empty() => Err(io::Error::other("the file is empty")),
        value => Ok(value.to_owned()),
    }
}
