//! The OS account that the private server runs as, and the directories that only that account can access.
//!
//! PostgreSQL refuses to run as root. Under `nobody` or `postgres`, any other process of that account could read the
//! data and use the socket, so when started by root, the server gets a user id and a group id that no account has.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, User, geteuid};

use super::process;

pub(super) enum ServerAccount {
    CurrentUser,
    Unprivileged { user_id: u32, group_id: u32 },
}

impl ServerAccount {
    pub fn select_account() -> Result<ServerAccount> {
        if !geteuid().is_root() {
            return Ok(ServerAccount::CurrentUser);
        }
        // Neither Debian nor systemd allocates ids in this range, and they fit into a container's 16-bit id space.
        let is_unallocated = |id: &u32| {
            matches!(
                (User::from_uid((*id).into()), Group::from_gid((*id).into())),
                (Ok(None) | Err(_), Ok(None) | Err(_))
            )
        };
        let id = (65520..=65533).find(is_unallocated);
        let id = id.context("no user id from 65520 to 65533 is free for PostgreSQL: run this as an ordinary user")?;
        Ok(ServerAccount::Unprivileged { user_id: id, group_id: id })
    }

    /// Returns the account for initdb, which requires a named user: `nobody`, in the server's group. Other processes of
    /// `nobody` lack that group, so they can neither enter the directory nor attach to initdb.
    pub fn to_named_account(&self) -> Result<ServerAccount> {
        let ServerAccount::Unprivileged { group_id, .. } = *self else { return Ok(ServerAccount::CurrentUser) };
        let nobody = User::from_name("nobody")?.context("there is no account nobody: run this as an ordinary user")?;
        Ok(ServerAccount::Unprivileged { user_id: nobody.uid.as_raw(), group_id })
    }

    /// Creates a directory that the current user owns, and that only the server may also traverse.
    pub fn create_private_directory(&self, directory: &Path) -> Result<()> {
        let metadata = create_directory(directory)?;
        ensure!(
            metadata.is_dir() && metadata.uid() == geteuid().as_raw(),
            "{} is a symlink or belongs to another user: remove it, or choose another directory",
            directory.display()
        );
        let mode = match *self {
            ServerAccount::CurrentUser => 0o700,
            ServerAccount::Unprivileged { group_id, .. } => lchown(directory, None, Some(group_id)).map(|()| 0o710)?,
        };
        Ok(fs::set_permissions(directory, Permissions::from_mode(mode))?)
    }

    /// Creates `directory` inside a private one if it is missing, and makes the server the owner of it and its
    /// contents.
    pub fn create_owned_directory(&self, directory: &Path) -> Result<()> {
        let metadata = create_directory(directory)?;
        match *self {
            ServerAccount::Unprivileged { user_id, group_id } if metadata.uid() != user_id => {
                change_owner(directory, user_id, group_id)
                    .with_context(|| format!("cannot change the owner of {} to user id {user_id}", directory.display()))
            }
            _ => Ok(()),
        }
    }

    /// Returns the path by which the server accesses `home`. On Linux it is an inherited file descriptor, which works
    /// even below `/root`.
    pub fn get_home_path(&self, home: &Path) -> PathBuf {
        match self {
            ServerAccount::Unprivileged { .. } if cfg!(target_os = "linux") => process::INHERITED_HOME_PATH.into(),
            _ => home.to_owned(),
        }
    }

    pub fn build_command(&self, program: &Path) -> Command {
        let mut command = process::build_command(program);
        if let ServerAccount::Unprivileged { user_id, group_id } = *self {
            // This also drops root's supplementary groups.
            command.uid(user_id).gid(group_id);
        }
        command
    }
}

fn create_directory(directory: &Path) -> Result<fs::Metadata> {
    match DirBuilder::new().mode(0o700).create(directory) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => directory.symlink_metadata(),
    }
    .with_context(|| format!("cannot create the directory {}", directory.display()))
}

/// Changes ownership recursively, without following symlinks. `path` itself is changed last, so that an interrupted
/// change is repeated.
fn change_owner(path: &Path, user_id: u32, group_id: u32) -> std::io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        for entry in fs::read_dir(path)? {
            change_owner(&entry?.path(), user_id, group_id)?;
        }
    }
    lchown(path, Some(user_id), Some(group_id))
}
