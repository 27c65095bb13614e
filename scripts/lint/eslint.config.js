// Patterns are relative to the repository's root, where scripts/lint-js runs ESLint.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/", "tests/data/"] },
  js.configs.recommended,
  { rules: { eqeqeq: "error", "prefer-const": "error" } },
  { files: ["src/script_runtime/**/*.js"], languageOptions: { globals: { queueMicrotask: "readonly", WebAssembly: "readonly" } } },
  {
    files: ["modules/**/*.js"],
    languageOptions: { sourceType: "script" },
    // The daemon calls the top-level functions, and tsc checks global names against pgjobd.d.ts.
    rules: { "no-unused-vars": ["error", { vars: "local" }], "no-undef": "off" },
  },
  { files: ["src/http/**/*.js"], languageOptions: { globals: globals.browser } },
  { files: ["**/*.mjs"], languageOptions: { globals: globals.nodeBuiltin } },
];
