//! The application shell that every page URL returns without a token: the layout, the login form and the script.

use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

const SECURITY_HEADERS: [(&str, &str); 2] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
];

const NAVIGATION_TABS: [(&str, &str); 5] =
    [("/", "Jobs"), ("/runs", "Runs"), ("/topology", "Topology"), ("/nodes", "Nodes"), ("/modules", "Modules")];

pub fn render_shell(headers: &HeaderMap) -> Response {
    // Prevents login CSRF: a token in a link from another page is only prefilled, and the user must submit the form.
    let is_from_link = headers.get("sec-fetch-site").is_none_or(|site| site != "none");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "pgjobd" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/base.css";
                link rel="stylesheet" href="/assets/pages.css";
                script type="module" src="/assets/main.js" {}
            }
            body data-linked[is_from_link] {
                noscript { p.empty { "The web UI needs JavaScript." } }
                div #app hidden {
                    a.skip href="#main" { "Skip to the page" }
                    (render_header())
                    p #trouble .notice.bad role="alert" hidden {}
                    main #main tabindex="-1" {}
                }
                (render_login_form())
                dialog #dialog aria-labelledby="dialog-title" {}
                p #toast role="status" {}
                template #failure {
                    div.empty { h1 { "This page cannot be shown" } p {} a.button href="/" { "Go to the jobs" } }
                }
            }
        }
    };
    (SECURITY_HEADERS, page).into_response()
}

fn render_brand() -> Markup {
    html! { img src="/assets/icon.svg" alt="" width="22" height="22"; "pgjobd" }
}

fn render_header() -> Markup {
    html! {
        header.top {
            a.brand href="/" { (render_brand()) }
            nav aria-label="Sections" { @for (href, name) in NAVIGATION_TABS { a href=(href) { (name) } } }
            div.tools {
                button #live .quiet aria-pressed="true" title="Keep the page up to date" { "Live" }
                button #theme .quiet aria-label="Switch between light and dark" title="Light or dark" {
                    svg viewBox="0 0 16 16" width="15" height="15" aria-hidden="true" {
                        circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" {}
                        path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" {}
                    }
                }
                span #role title="The token's role" {}
                button #logout .quiet { "Log out" }
            }
        }
    }
}

fn render_login_form() -> Markup {
    html! {
        form #login .card hidden {
            h1.brand { (render_brand()) }
            label for="token" { "Token" }
            input #token type="password" required autocomplete="current-password" placeholder="pgjobd_…";
            p #refusal .refusal role="alert" {}
            button.primary { "Log in" }
            p.muted { "A token acts as the role that made it. Make one in psql:" }
            pre { "select pgjobd.create_token('browser');" }
        }
    }
}
