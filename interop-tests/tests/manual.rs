//! The manual's links lead somewhere, and its snippets compile.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use rfx_interop::{Run, scratch_dir, workspace_dir};

/// The file that hands pages to rustdoc.
const DOCTESTS: &str = "provider/rnic/src/manual.rs";

/// What the tests need of a Markdown file.
#[derive(Default)]
struct Page {
    /// From the top of the source tree.
    path: PathBuf,
    links: Vec<String>,
    anchors: HashSet<String>,
    blocks: Vec<Block>,
}

struct Block {
    line: usize,
    /// What follows the fence, split at commas: the language, and then rustdoc's attributes.
    labels: Vec<String>,
    code: String,
}

impl Page {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(workspace_dir().join(path)).unwrap();
        let mut page = Self { path: path.into(), ..Self::default() };
        // The text of the present heading or block.
        let mut content = String::new();
        for (event, range) in Parser::new_ext(&text, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => content.clear(),
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&content),
                Event::Start(Tag::CodeBlock(kind)) => {
                    let info = if let CodeBlockKind::Fenced(info) = &kind { &**info } else { "" };
                    let labels = info.split(',').map(|label| label.trim().to_owned()).collect();
                    let line = text[..range.start].matches('\n').count() + 1;
                    page.blocks.push(Block { line, labels, code: String::new() });
                    content.clear();
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().code = content.clone();
                }
                Event::Text(part) | Event::Code(part) => content += &part,
                _ => {}
            }
        }
        page
    }

    /// Names a heading as GitHub does, with a number if it repeats.
    fn add_anchor(&mut self, heading: &str) {
        let mut name = heading.to_lowercase().replace(' ', "-");
        name.retain(|it| it.is_alphanumeric() || "-_".contains(it));
        let mut names = [name.clone()].into_iter().chain((1..).map(|n| format!("{name}-{n}")));
        let free = names.find(|name| !self.anchors.contains(name));
        self.anchors.extend(free);
    }

    fn blocks_in(&self, language: &str) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(move |block| block.labels[0] == language)
    }

    fn leads_somewhere(&self, link: &str) -> bool {
        let (file, anchor) = link.split_once('#').map_or((link, None), |(a, b)| (a, Some(b)));
        let target =
            if file.is_empty() { self.path.clone() } else { self.path.with_file_name(file) };
        workspace_dir().join(&target).exists()
            && anchor.is_none_or(|anchor| Self::read(&target).anchors.contains(anchor))
    }
}

/// The pages of docs/, and those beside the code.
fn pages() -> Vec<Page> {
    let folders = ["", "docs", "fuzz", "interop-tests/captures"].map(Path::new);
    let files = folders.into_iter().flat_map(|folder| {
        let entries = fs::read_dir(workspace_dir().join(folder)).unwrap();
        entries.map(move |entry| folder.join(entry.unwrap().file_name()))
    });
    let pages = files.filter(|file| file.extension().is_some_and(|it| it == "md"));
    let pages = Vec::from_iter(pages.map(|file| Page::read(&file)));
    assert!(pages.len() > 20, "only {} pages were found", pages.len());
    pages
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        let relative = page.links.iter().filter(|link| !link.contains("://"));
        let dead = relative.filter(|link| !page.leads_somewhere(link));
        broken.extend(dead.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let links = Page::read(Path::new("README.md")).links;
    for page in pages().iter().filter(|page| page.path.starts_with("docs")) {
        let is_listed = links.iter().any(|link| page.path == Path::new(link));
        assert!(is_listed, "README.md has no link to {}", page.path.display());
    }
}

#[test]
fn every_c_snippet_compiles() {
    let mut compiled = 0;
    for page in pages() {
        for Block { line, code, .. } in page.blocks_in("c") {
            let source = scratch_dir("manual").join("snippet.c");
            // Errors then name the page and its line.
            fs::write(&source, format!("#line {} {:?}\n{code}", line + 1, page.path)).unwrap();
            Command::new("cc")
                .args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-c", "-o", "/dev/null"])
                .args(["-include", "err.h", "-include", "infiniband/rfxdv.h", "-I"])
                .arg(workspace_dir().join("provider/verbs/include"))
                .arg(source)
                .run();
            compiled += 1;
        }
    }
    assert!(compiled > 0, "no snippet was found");
}

#[test]
fn every_rust_snippet_is_a_doctest() {
    let doctests = fs::read_to_string(workspace_dir().join(DOCTESTS)).unwrap();
    let mut found = 0;
    for page in pages() {
        let path = page.path.display();
        // Or Rust or C could pass unseen.
        if let Some(Block { line, .. }) = page.blocks_in("").next() {
            panic!("{path}:{line}: give this block a language");
        }
        for Block { line, labels, code } in page.blocks_in("rust") {
            let has = |label: &str| labels.iter().any(|it| it == label);
            let inclusion = format!("#[doc = include_str!(\"../../../{path}\")]");
            assert!(doctests.contains(&inclusion), "{path} has Rust: add it to {DOCTESTS}");
            assert!(!has("ignore"), "{path}:{line}: an ignored snippet is not compiled");
            assert!(
                has("no_run") || !code.contains("Device::open("),
                "{path}:{line}: this would use the machine's own network; mark it no_run"
            );
            found += 1;
        }
    }
    assert!(found > 0, "no snippet was found");
}
