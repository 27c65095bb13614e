//! The documentation: its examples must run, and its links must resolve.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};

struct Page {
    path: PathBuf,
    /// The lines outside fenced code blocks.
    prose_lines: Vec<String>,
    blocks: Vec<CodeBlock>,
}

struct CodeBlock {
    /// The whole info string after the opening fence, so `sql ignore` does not match `sql`.
    language: String,
    first_line: usize,
    text: String,
}

impl Page {
    fn read(path: PathBuf) -> Page {
        let (mut prose_lines, mut blocks) = (Vec::new(), Vec::new());
        let text = fs::read_to_string(&path).unwrap();
        let mut lines = text.lines().zip(1..);
        while let Some((line, line_number)) = lines.next() {
            let Some(language) = line.trim_start().strip_prefix("```") else {
                prose_lines.push(line.to_owned());
                continue;
            };
            let block_lines = lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```");
            let text = block_lines.flat_map(|line| [line, "\n"]).collect();
            blocks.push(CodeBlock { language: language.to_owned(), first_line: line_number + 1, text });
        }
        Page { path, prose_lines, blocks }
    }

    fn read_all() -> Vec<Page> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
        docs.chain([root.join("README.md")]).map(Page::read).collect()
    }

    fn filter_blocks(&self, languages: &[&str]) -> Vec<&CodeBlock> {
        self.blocks.iter().filter(|block| languages.contains(&block.language.as_str())).collect()
    }

    /// Runs the page's SQL blocks in one psql session, as the daemon role of a new database.
    fn run_sql(&self) {
        // Pad each block to its line number in the page, so that psql's errors have the page's line numbers.
        let mut script = String::new();
        for block in self.filter_blocks(&["sql"]) {
            script += &"\n".repeat(block.first_line - 1 - script.lines().count());
            script += &block.text;
        }
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join(self.path.file_name().unwrap());
        fs::write(&file, script).unwrap();

        let test_db = TestDatabase::new();
        let _daemon = test_db.start_daemon(&[]);
        let mut psql = Postgres::get_shared().build_client_command("psql");
        psql.env("PGOPTIONS", "-c search_path=public,pgjobd -c statement_timeout=90s");
        run_process(
            psql.args(["-X", "--set=ON_ERROR_STOP=1", "--dbname", &test_db.build_url(&test_db.name), "--file"])
                .arg(file),
        );

        let due_condition = "state in ('waiting', 'running') and trigger <> 'schedule' and scheduled <= now()";
        test_db.wait_for_rows(&format!("select job, waiting_for from run where {due_condition}"), "");
        // By convention, an example that is intended to fail divides by zero.
        assert_eq!(
            test_db.query("select job, error from run where state = 'failed' and error !~ 'division by zero'"),
            ""
        );
    }

    /// Returns the anchors that GitHub generates from the page's headings.
    fn list_anchors(&self) -> Vec<String> {
        let headings = self.prose_lines.iter().filter(|line| line.starts_with('#'));
        let format_anchor = |line: &String| {
            let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            title.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
        };
        headings.map(format_anchor).collect()
    }
}

/// Returns the source location and text of every code block in one of `languages`.
fn list_examples(languages: &[&str]) -> Vec<(String, String)> {
    let mut examples = Vec::new();
    for page in Page::read_all() {
        let locate_example =
            |block: &CodeBlock| (format!("{}:{}", page.path.display(), block.first_line), block.text.clone());
        examples.extend(page.filter_blocks(languages).into_iter().map(locate_example));
    }
    assert!(!examples.is_empty());
    examples
}

#[test]
fn sql_examples_of_each_page_run_in_order() {
    let pages: Vec<_> = Page::read_all().into_iter().filter(|page| !page.filter_blocks(&["sql"]).is_empty()).collect();
    assert!(!pages.is_empty());
    let failed_pages = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for chunk in pages.chunks(pages.len().div_ceil(3)) {
            scope.spawn(|| {
                for page in chunk.iter().filter(|page| std::panic::catch_unwind(|| page.run_sql()).is_err()) {
                    failed_pages.lock().unwrap().push(&page.path);
                }
            });
        }
    });
    assert!(failed_pages.lock().unwrap().is_empty(), "{failed_pages:?}");
}

#[test]
fn javascript_examples_compile() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let compile_script = |text: &str| {
        test_db.run_text(
            "script",
            &format!("async function example() {{ {text} }} function run() {{}}"),
            "state, error",
        )
    };
    assert!(compile_script("let a b;").contains("SyntaxError"));
    for (source_location, text) in list_examples(&["js", "javascript"]) {
        assert_eq!(compile_script(&text), "succeeded|", "{source_location}");
    }
}

#[test]
fn json_examples_parse_and_module_examples_pass_check() {
    let mut module_count = 0;
    for (source_location, text) in list_examples(&["json"]) {
        let json: Value = serde_json::from_str(&text).unwrap_or_else(|error| panic!("{source_location}: {error}"));
        if !json["jobs"].is_object() && !json["textresources"].is_object() {
            continue;
        }
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("example.json"), &text).unwrap();
        let texts = json["textresources"].as_object().into_iter().flat_map(|entries| entries.values());
        for url in texts.filter(|text| text["method"] == "url").map(|text| text["value"].as_str().unwrap()) {
            let file = directory.path().join(url.trim_start_matches("classpath:").trim_start_matches('/'));
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "the page does not show this file").unwrap();
        }
        println!("{source_location}");
        run_process(Command::new(env!("CARGO_BIN_EXE_pgjobd")).env_clear().arg("check").arg(directory.path()));
        module_count += 1;
    }
    assert!(module_count > 0);
}

#[test]
fn relative_links_resolve_to_files_and_headings() {
    let mut broken_links = Vec::new();
    for page in Page::read_all() {
        let links = page
            .prose_lines
            .iter()
            .flat_map(|line| line.split("](").skip(1))
            .filter_map(|suffix| suffix.split_once(')'));
        for (link, _) in links.filter(|(link, _)| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            if !target.exists()
                || !(anchor.is_empty() || Page::read(target).list_anchors().iter().any(|candidate| candidate == anchor))
            {
                broken_links.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(broken_links.is_empty(), "{broken_links:#?}");
}
