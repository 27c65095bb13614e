//! Prints a list page by page, in constant memory.

use std::io::{self, Write};

use serde::Serialize;

use super::table::Table;
use super::terminal::{escape_json, print_stderr};
use crate::client::{self, Page};

const PAGE_SIZE: u64 = 1_000;

pub struct Listing {
    pub json: bool,
    pub table: Table,
    pub limit: u64,
    pub cursor: Option<String>,
    /// Printed to standard error if the list has no items.
    pub empty_message: &'static str,
}

impl Listing {
    /// Prints the items that `fetch_page(cursor, limit)` returns. The JSON output has the same structure as a page of
    /// the HTTP API.
    pub async fn print<T: Serialize>(
        mut self,
        fetch_page: impl AsyncFn(Option<String>, Option<u32>) -> client::Result<Page<T>>,
        format_row: impl Fn(&T) -> Vec<String>,
    ) -> anyhow::Result<()> {
        let (mut printed_count, mut buffer) = (0, String::from(r#"{"items":["#));
        loop {
            let Page { items, next } =
                fetch_page(self.cursor, Some(PAGE_SIZE.min(self.limit - printed_count) as u32)).await?;
            for item in &items {
                if self.json {
                    buffer.extend([
                        if printed_count == 0 { "\n" } else { ",\n" },
                        &escape_json(&serde_json::to_string(item)?),
                    ]);
                } else {
                    self.table.add_row(format_row(item));
                }
                printed_count += 1;
            }
            if self.json {
                io::stdout().write_all(std::mem::take(&mut buffer).as_bytes())?;
            } else if !items.is_empty() {
                self.table.print()?;
            }
            self.cursor = next;
            if self.cursor.is_none() || printed_count >= self.limit {
                break;
            }
        }
        match self.cursor {
            next if self.json => writeln!(io::stdout(), "\n],\"next\":{}}}", serde_json::to_string(&next)?)?,
            Some(next) => print_stderr(&format!("there are more: add --cursor {next}")),
            None if printed_count == 0 => print_stderr(self.empty_message),
            None => {}
        }
        Ok(())
    }
}
