//! Compiles TypeScript to JavaScript, and maps positions in the output back to the source text.
//!
//! The parser is recursive and can overflow its stack, so only a script process may call these functions.

use std::path::{Path, PathBuf};

use oxc::allocator::Allocator;
use oxc::ast::ast::{Expression, Program, Statement};
use oxc::codegen::{Codegen, CodegenOptions, CommentOptions};
use oxc::diagnostics::OxcDiagnostic;
use oxc::parser::{ParseOptions, Parser, ParserReturn};
use oxc::semantic::SemanticBuilder;
use oxc::span::SourceType;
use oxc::syntax::line_terminator::is_line_terminator;
use oxc::transformer::{JsxOptions, TransformOptions, Transformer};

/// oxc requires a path for the transformer and the source map. It appears in no output.
const SOURCE_PATH: &str = "script.ts";

/// `line` and `column` start at 1, and `column` counts UTF-16 code units, as in V8's errors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyntaxError {
    pub message: String,
    pub line: u32,
    pub column: u32,
}

/// A line and a column, in the units of [`SyntaxError`].
type Position = (u32, u32);

#[derive(Debug, Clone, Copy)]
struct Mapping {
    generated: Position,
    original: Position,
}

/// The original position of each token in the generated code.
#[derive(Debug, Clone)]
pub struct PositionMap {
    /// Sorted by `generated`.
    mappings: Vec<Mapping>,
}

impl PositionMap {
    /// Returns the original line and column of the token at `line` and `column` of the generated code, or else of the
    /// nearest token. All four values start at 1.
    pub fn find_original(&self, line: u32, column: u32) -> (u32, u32) {
        let (before, after) =
            self.mappings.split_at(self.mappings.partition_point(|mapping| mapping.generated <= (line, column)));
        let candidates = [before.last(), after.first()];
        let on_same_line = candidates.into_iter().flatten().find(|mapping| mapping.generated.0 == line);
        on_same_line.or(before.last()).or(after.first()).map_or((1, 1), |mapping| mapping.original)
    }
}

#[derive(Debug, Clone)]
pub struct Transpiled {
    pub code: String,
    pub positions: PositionMap,
}

/// Removes types, and compiles enums, namespaces and parameter properties. Types are not checked, and no other syntax is
/// lowered. The output has an `import` or `export` declaration exactly if `text` has one.
pub fn transpile(text: &str) -> Result<Transpiled, SyntaxError> {
    let text = strip_byte_order_mark(text);
    let allocator = Allocator::default();
    let ParserReturn { mut program, diagnostics, .. } = parse_program(&allocator, text, SourceType::ts());
    reject_diagnostics(text, diagnostics.errors())?;
    let is_module = has_module_declaration(&program);

    let analysis = SemanticBuilder::new_compiler().with_check_syntax_error(true).with_enum_eval(true).build(&program);
    reject_diagnostics(text, analysis.diagnostics.errors())?;
    let scoping = analysis.semantic.into_scoping();

    let options = TransformOptions { jsx: JsxOptions::disable(), ..TransformOptions::default() };
    let transformed =
        Transformer::new(&allocator, Path::new(SOURCE_PATH), &options).build_with_scoping(scoping, &mut program);
    // The transformer only warns about syntax that it cannot compile, such as `export let` in a namespace.
    reject_diagnostics(text, transformed.diagnostics.iter())?;
    if !is_module {
        // The transformer adds `export {}` when it removes a top-level type alias.
        program.body.retain(|statement| !statement.is_module_declaration());
    }
    program.hashbang = None;

    let mut transpiled = generate_code(&program);
    if is_module && !has_module_declaration(&program) {
        transpiled.code.push_str("export {};\n");
    }
    Ok(transpiled)
}

/// Returns the distinct literal specifiers of the `import("...")` expressions in `javascript`, or none if it does not
/// parse.
pub fn list_dynamic_imports(javascript: &str) -> Vec<String> {
    let javascript = strip_byte_order_mark(javascript);
    if !javascript.contains("import") {
        return Vec::new();
    }
    let allocator = Allocator::default();
    let parsed = parse_program(&allocator, javascript, SourceType::unambiguous());
    if parsed.diagnostics.has_errors() {
        return Vec::new();
    }
    let arguments = parsed.module_record.dynamic_imports.iter().map(|import| import.module_request);
    let specifiers = arguments.filter_map(|span| parse_string_literal(&allocator, span.source_text(javascript)));
    specifiers.collect::<indexmap::IndexSet<_>>().into_iter().collect()
}

fn strip_byte_order_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

fn parse_program<'a>(allocator: &'a Allocator, text: &'a str, source_type: SourceType) -> ParserReturn<'a> {
    // A classic script is compiled as a function body.
    let options = ParseOptions { allow_return_outside_function: true, ..ParseOptions::default() };
    Parser::new(allocator, text, source_type).with_options(options).parse()
}

fn parse_string_literal(allocator: &Allocator, text: &str) -> Option<String> {
    match Parser::new(allocator, text, SourceType::mjs()).parse_expression().ok()?.without_parentheses() {
        Expression::StringLiteral(literal) => Some(literal.value.to_string()),
        Expression::TemplateLiteral(template) => template.single_quasi().map(|value| value.to_string()),
        _ => None,
    }
}

/// `export = value` does not count, because it compiles to the `module.exports = value` of a classic script.
fn has_module_declaration(program: &Program) -> bool {
    let mut declarations = program.body.iter().filter(|statement| statement.is_module_declaration());
    declarations.any(|statement| !matches!(statement, Statement::TSExportAssignment(_)))
}

fn generate_code(program: &Program) -> Transpiled {
    let options = CodegenOptions {
        comments: CommentOptions::disabled(),
        source_map_path: Some(PathBuf::from(SOURCE_PATH)),
        ..CodegenOptions::default()
    };
    let output = Codegen::new().with_options(options).build(program);
    let mappings = output.map.iter().flat_map(|map| map.get_tokens()).map(|token| Mapping {
        generated: (token.get_dst_line() + 1, token.get_dst_col() + 1),
        original: (token.get_src_line() + 1, token.get_src_col() + 1),
    });
    let positions = PositionMap { mappings: mappings.collect() };
    Transpiled { code: output.code, positions }
}

/// Fails with the diagnostic that comes first in `text`, if there is one.
fn reject_diagnostics<'a>(text: &str, diagnostics: impl Iterator<Item = &'a OxcDiagnostic>) -> Result<(), SyntaxError> {
    let Some(diagnostic) = diagnostics.min_by_key(|diagnostic| find_error_offset(diagnostic)) else {
        return Ok(());
    };
    let (line, column) = compute_position(text, find_error_offset(diagnostic));
    Err(SyntaxError { message: diagnostic.message.to_string(), line, column })
}

/// A diagnostic's other labels precede the error, as an opening bracket or an earlier declaration does.
fn find_error_offset(diagnostic: &OxcDiagnostic) -> usize {
    let label = diagnostic.labels.iter().max_by_key(|label| (label.primary(), label.offset()));
    label.map_or(0, |label| label.offset() as usize)
}

fn compute_position(text: &str, byte_offset: usize) -> Position {
    let prefix = text[..text.floor_char_boundary(byte_offset)].replace("\r\n", "\n");
    let line_break_count = prefix.matches(is_line_terminator).count();
    let last_line = prefix.rsplit(is_line_terminator).next().unwrap_or_default();
    (line_break_count as u32 + 1, last_line.encode_utf16().count() as u32 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The generated code, with each run of whitespace replaced by one space.
    fn transpile_to_line(text: &str) -> String {
        transpile(text).unwrap().code.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// The original position of the first `token` in the generated code.
    fn find_token(text: &str, token: &str) -> Position {
        let Transpiled { code, positions } = transpile(text).unwrap();
        let (line, column) = compute_position(&code, code.find(token).unwrap());
        positions.find_original(line, column)
    }

    fn get_error_position(text: &str) -> Position {
        let error = transpile(text).unwrap_err();
        (error.line, error.column)
    }

    #[test]
    fn types_are_removed() {
        let text = "interface A { a: 1 }\nfunction run<T>(a: A, b?: T): number { return (a as any).a! satisfies 1; }";
        assert_eq!(transpile_to_line(text), "function run(a, b) { return a.a; }");
    }

    #[test]
    fn classic_script_stays_classic() {
        assert_eq!(transpile_to_line("type A = 1;\ntotal = 1;\nreturn total;"), "total = 1; return total;");
        assert_eq!(transpile_to_line("'use strict'; let a: 1;"), r#""use strict"; let a;"#);
        assert_eq!(transpile_to_line("var await = 1, static = 2;"), "var await = 1, static = 2;");
        let code = transpile_to_line("namespace N { export const a = 1; }");
        assert!(!code.contains("export") && !code.contains("use strict"), "{code}");
    }

    #[test]
    fn commonjs_assignments_compile_to_classic_script() {
        let code = transpile_to_line("import a = require('a');\nexport = { b: a };");
        assert_eq!(code, r#"const a = require("a"); module.exports = { b: a };"#);
    }

    #[test]
    fn module_with_only_types_stays_module() {
        for text in [
            "import type { A } from './a.ts';",
            "import { A } from './a.ts'; type B = A;",
            "export interface A {}",
            "export declare const a: 1;",
            "export namespace N { export type A = 1; }",
        ] {
            assert_eq!(transpile_to_line(text), "export {};", "{text}");
        }
    }

    #[test]
    fn imports_used_only_as_types_are_dropped() {
        let code = transpile_to_line("import { A, b } from './a.ts'; import './c.ts'; export const d: A = b;");
        assert_eq!(code, r#"import { b } from "./a.ts"; import "./c.ts"; export const d = b;"#);
    }

    #[test]
    fn enums_and_parameter_properties_are_compiled() {
        let code = transpile_to_line("enum Level { Low, High = 5 }\nclass A { constructor(private a: Level) {} }");
        assert!(code.contains(r#"Level[Level["High"] = 5] = "High""#), "{code}");
        assert!(code.contains("this.a = a;"), "{code}");
    }

    #[test]
    fn other_syntax_is_not_lowered() {
        let text = "class A { #a = 1; static b; } async function* f({ ...c }) { using d = c?.e ?? 2 ** 3; }";
        assert_eq!(transpile_to_line(text), text);
    }

    #[test]
    fn positions_refer_to_source_text() {
        let text = "interface A {\n  a: 1;\n}\n\nfunction run(a: A): void { a.missing(); }\n";
        assert_eq!(find_token(text, "missing"), (5, 30));
        assert_eq!(find_token(&text.replace('\n', "\r\n"), "missing"), (5, 30));
        assert_eq!(find_token(&format!("\u{feff}#!/usr/bin/env node\n{text}"), "missing"), (6, 30));
        assert_eq!(find_token("\u{feff}let a: 'é😀' = ['😀', missing];", "missing"), (1, 23));
    }

    #[test]
    fn position_between_tokens_maps_to_nearest_token() {
        let positions = transpile("\n\nfunction f() {\n\n    g();\n}").unwrap().positions;
        assert_eq!(positions.find_original(2, 1), (5, 5));
        assert_eq!(positions.find_original(100, 1).0, 6);
        assert_eq!(transpile("type A = 1;").unwrap().positions.find_original(3, 3), (1, 1));
    }

    #[test]
    fn syntax_error_has_position_in_utf16_units() {
        assert_eq!(get_error_position("\u{feff}let a = ;"), (1, 9));
        assert_eq!(get_error_position("let a;\r\nlet b;\rlet é = '😀' + ;"), (3, 16));
        assert_eq!(get_error_position("f(1,\n  2;"), (2, 4));
        assert_eq!(get_error_position("let a;\nlet a;"), (2, 5));
    }

    #[test]
    fn syntax_that_cannot_be_compiled_is_error() {
        assert_eq!(get_error_position("namespace N {\n  export let a = 1;\n}").0, 2);
    }

    #[test]
    fn dynamic_imports_with_literal_specifiers_are_listed() {
        let text = r#"import "./static.js"; // import("./comment.js")
            await import("./a.js"); import('./\x62.js', {}); import(`./c.js`); import("./a.js");
            import(name); import(`./${name}.js`); import("./" + name);"#;
        assert_eq!(list_dynamic_imports(text), ["./a.js", "./b.js", "./c.js"]);
        assert_eq!(list_dynamic_imports("return import('./a.js');"), ["./a.js"]);
        assert!(list_dynamic_imports("import('./a.js'); let = = 1").is_empty());
    }
}
