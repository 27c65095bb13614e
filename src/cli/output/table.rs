//! Text tables with one line per row, fitted to the terminal's width. Output to a pipe is never truncated.

use std::io::{self, BufWriter, Write};

use console::{Style, Term, measure_text_width, truncate_str};

use super::terminal::{escape_json, escape_line, get_style, is_time};
use crate::domain::display;

/// No column is truncated below this width.
const MIN_COLUMN_WIDTH: usize = 19;
/// The maximum padded width of a column in a pipe, so that one long cell does not widen every row.
const MAX_PADDED_WIDTH: usize = 60;
const COLUMN_GAP: usize = 2;

pub struct Table {
    /// The first row holds the headings.
    rows: Vec<Vec<String>>,
    state_column: Option<usize>,
    /// Whether the headings have been printed.
    has_printed_headings: bool,
}

impl Table {
    pub fn new<T: AsRef<str>>(headings: impl IntoIterator<Item = T>) -> Table {
        let mut table = Table { rows: Vec::new(), state_column: None, has_printed_headings: false };
        table.add_row(headings);
        table
    }

    /// Styles the cells under `heading` as run states.
    pub fn with_state_column(self, heading: &str) -> Table {
        Table { state_column: self.rows[0].iter().position(|cell| cell == heading), ..self }
    }

    pub fn add_row<T: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = T>) {
        self.rows.push(cells.into_iter().map(|cell| escape_line(cell.as_ref()).into_owned()).collect());
    }

    /// Prints the rows that have been added since the last call.
    pub fn print(&mut self) -> io::Result<()> {
        let terminal_width = Term::stdout().size_checked().map(|(_, columns)| usize::from(columns));
        let mut stdout = BufWriter::new(io::stdout().lock());
        self.write(&mut stdout, terminal_width)?;
        self.rows.truncate(1);
        self.has_printed_headings = true;
        stdout.flush()
    }

    fn write(&self, out: &mut impl Write, terminal_width: Option<usize>) -> io::Result<()> {
        let widths = self.compute_widths(terminal_width);
        for (row_index, row) in self.rows.iter().enumerate().skip(self.has_printed_headings.into()) {
            let mut padding = 0;
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                let is_too_wide = terminal_width.is_some() && measure_text_width(cell) > width;
                let cell = if is_too_wide { truncate_str(cell, width, "…") } else { cell.into() };
                if !cell.is_empty() {
                    let style = match row_index {
                        0 => Style::new().bold(),
                        _ if self.state_column == Some(column) => get_style(&cell),
                        _ => Style::new(),
                    };
                    write!(out, "{:padding$}{}", "", style.apply_to(&cell))?;
                    padding = 0;
                }
                padding += width.saturating_sub(measure_text_width(&cell)) + COLUMN_GAP;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    fn compute_widths(&self, terminal_width: Option<usize>) -> Vec<usize> {
        let measure_column =
            |column: usize| self.rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
        let mut widths: Vec<usize> = (0..self.rows[0].len())
            .map(|column| measure_column(column).min(terminal_width.unwrap_or(MAX_PADDED_WIDTH)))
            .collect();
        // Truncating a timestamp would remove its UTC offset.
        let is_truncatable: Vec<bool> = (0..widths.len())
            .map(|column| terminal_width.is_some() && !self.rows.iter().any(|row| is_time(&row[column])))
            .collect();
        while terminal_width.is_some_and(|terminal_width| {
            widths.iter().map(|width| width + COLUMN_GAP).sum::<usize>() > terminal_width + COLUMN_GAP
        }) && let Some(column) = (0..widths.len())
            .filter(|&column| is_truncatable[column] && widths[column] > MIN_COLUMN_WIDTH)
            .max_by_key(|&column| widths[column])
        {
            widths[column] -= 1;
        }
        widths
    }
}

/// Prints a run's result without loss of numeric precision: rows as a table, and any other value as JSON.
pub fn print_result(json: &str) -> io::Result<()> {
    let Some((columns, rows)) = display::parse_json_table(json) else {
        return writeln!(io::stdout().lock(), "{}", escape_json(json));
    };
    let mut table = Table::new(columns);
    rows.into_iter().for_each(|row| table.add_row(row));
    table.print()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_aligned_and_truncated_only_on_a_terminal() {
        console::set_colors_enabled(false);
        let mut table = Table::new(["NAME", "STATE", "ERROR"]);
        table.add_row(["日本", "", "a rather long error message\nwith two lines"]);
        table.add_row(["b", "failed", ""]);
        let render = |terminal_width| {
            let mut buffer = Vec::new();
            table.write(&mut buffer, terminal_width).unwrap();
            String::from_utf8(buffer).unwrap()
        };
        let expected_output = |error: &str| format!("NAME  STATE   ERROR\n日本          {error}\nb     failed\n");
        assert_eq!(render(None), expected_output(r"a rather long error message\nwith two lines"));
        assert_eq!(render(Some(34)), expected_output("a rather long error…"));
    }

    #[test]
    fn narrow_terminal_does_not_truncate_time_offset() {
        console::set_colors_enabled(false);
        let mut table = Table::new(["NEXT RUN", "NOTE"]);
        table.add_row(["2027-01-04 09:30:00+09:00", "a rather long error message"]);
        let mut output = Vec::new();
        table.write(&mut output, Some(40)).unwrap();
        assert!(String::from_utf8(output).unwrap().ends_with("\n2027-01-04 09:30:00+09:00  a rather long erro…\n"));
    }
}
