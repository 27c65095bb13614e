//! Caches the result of a directory scan, in serialized form, which needs far less memory than the parsed modules.

use std::io;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::loader::{self, FileLimits, ParsedModule};
use super::manifest::ResourceMethod;
use super::{text_file, url};

#[derive(Clone, Default)]
pub struct ScanCache {
    pub files: Arc<[CachedFile]>,
    /// The hash of the module files, or `None` if they changed while they were being parsed.
    content_hash: Option<[u8; 32]>,
}

pub struct CachedFile {
    pub source: String,
    pub content: Result<SerializedModule, String>,
    pub warnings: Vec<String>,
}

pub struct SerializedModule {
    pub name: String,
    pub version: String,
    pub digest: String,
    pub jobs: Vec<Uuid>,
    /// The complete module, serialized as JSON.
    pub bundle: String,
    /// Each URL that the module references, with the file's content at scan time.
    url_contents: Vec<(String, String)>,
}

impl ScanCache {
    /// Reads `directory`, and parses its modules unless no file has changed. Performs blocking I/O.
    pub fn rescan(self, directory: &Path, limits: &FileLimits) -> io::Result<ScanCache> {
        let hash_before = hash_module_files(directory, limits)?;
        if self.content_hash == Some(hash_before)
            && self.files.iter().all(|file| file.are_resources_unchanged(directory, limits))
        {
            return Ok(self);
        }
        let to_cached_file = |parsed: loader::ModuleParseResult| CachedFile {
            source: parsed.source,
            content: parsed.content.map(SerializedModule::new),
            warnings: parsed.warnings,
        };
        let files = loader::scan_directory(directory, limits)?.into_iter().map(to_cached_file).collect();
        Ok(ScanCache {
            files,
            content_hash: hash_module_files(directory, limits).ok().filter(|hash_after| *hash_after == hash_before),
        })
    }
}

impl CachedFile {
    /// Returns whether all referenced files are unchanged. False for an invalid module, whose references are unknown.
    fn are_resources_unchanged(&self, directory: &Path, limits: &FileLimits) -> bool {
        let file = directory.join(&self.source);
        let read_url =
            |url: &str| url::read_resource(url, file.parent().unwrap_or(directory), directory, limits.text_bytes);
        self.content
            .as_ref()
            .is_ok_and(|module| module.url_contents.iter().all(|(url, text)| read_url(url).as_ref() == Ok(text)))
    }
}

impl SerializedModule {
    fn new(module: ParsedModule) -> SerializedModule {
        let url_resources = module.textresources.iter().filter(|text| text.method == Some(ResourceMethod::Url));
        SerializedModule {
            bundle: serde_json::to_string(&module).expect("a module is serializable"),
            jobs: module.jobs.iter().map(|job| job.uuid).collect(),
            url_contents: url_resources.map(|text| (text.value.0.clone(), text.text.clone())).collect(),
            name: module.name,
            version: module.version,
            digest: module.digest,
        }
    }
}

/// Hashes the paths and contents of the module files.
fn hash_module_files(directory: &Path, limits: &FileLimits) -> io::Result<[u8; 32]> {
    let mut hasher = Sha256::new();
    for file in loader::list_module_files(directory)? {
        let content = text_file::read_validated_text(&file, "", limits.module_bytes).unwrap_or_default();
        for part in [file.as_os_str().as_encoded_bytes(), content.as_bytes()] {
            hasher.update(part);
            hasher.update([0]);
        }
    }
    Ok(hasher.finalize().into())
}
