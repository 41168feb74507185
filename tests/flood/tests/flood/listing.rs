//! A table as `nft` lists it, in pieces that tests can edit.

use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Listing {
    pub sets: BTreeMap<String, Set>,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Clone, PartialEq)]
pub struct Set {
    /// `set` or `map`.
    pub kind: String,
    /// Differs if the set was replaced.
    pub handle: String,
    pub declaration: String,
    /// Sorted.
    pub elements: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Chain {
    /// The `type ... hook ...` line of a base chain.
    pub hook: Option<String>,
    pub rules: Vec<String>,
}

impl Listing {
    pub fn read(family: &str) -> Self {
        let text =
            testkit::try_run("nft", &["--handle", "list", "table", family, "nftsvc"], "").unwrap();
        let mut listing = Self::default();
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let words: Vec<_> = line.split_whitespace().collect();
            let [kind @ ("set" | "map" | "chain"), name, "{", .., handle] = words[..] else {
                continue;
            };
            let body = lines.by_ref().take_while(|line| *line != "\t}");
            let body = body.map(|line| line.split(" # handle").next().unwrap().trim());
            let mut body: Vec<_> = body
                .filter(|line| !line.starts_with("comment"))
                .map(String::from)
                .collect();
            if kind == "chain" {
                let hook = body.extract_if(.., |line| line.starts_with("type ")).next();
                listing
                    .chains
                    .insert(name.into(), Chain { hook, rules: body });
            } else {
                let body = body.join("\n");
                let (declaration, elements) = body.split_once("elements = ").unwrap_or((&body, ""));
                let (kind, handle, declaration) = (kind.into(), handle.into(), declaration.into());
                let mut elements: Vec<_> = items(elements).map(String::from).collect();
                elements.sort();
                listing.sets.insert(
                    name.into(),
                    Set {
                        kind,
                        handle,
                        declaration,
                        elements,
                    },
                );
            }
        }
        listing
    }

    /// Applies the `delete element` lines of a transaction, and nothing else.
    pub fn after_deletions(&self, family: &str, transaction: &str) -> Self {
        let mut listing = self.clone();
        let start = format!("delete element {family} nftsvc ");
        for line in transaction
            .lines()
            .filter_map(|line| line.strip_prefix(&start))
        {
            let (name, keys) = line.split_once(' ').unwrap();
            // No rule reads it, and a commit deletes there what it has just added.
            if name == "former-endpoints" {
                continue;
            }
            let elements = &mut listing.set(name).elements;
            for deleted in items(keys) {
                let found = elements
                    .iter()
                    .position(|element| key(element) == key(deleted));
                elements.remove(found.unwrap_or_else(|| panic!("no {deleted} in {name}")));
            }
        }
        listing
    }

    /// Takes the elements that expire from the transaction, so that no clock matters.
    pub fn with_departed(mut self, family: &str, transaction: &str) -> Self {
        for (name, set) in &mut self.sets {
            if name.ends_with("departed") {
                let start = format!("add element {family} nftsvc {name} ");
                let lists = transaction.lines().filter_map(|it| it.strip_prefix(&start));
                let keys = lists
                    .flat_map(items)
                    .filter_map(|it| it.split(" timeout").next());
                set.elements = keys.map(String::from).collect();
                let key = set.declaration.lines().next().unwrap();
                set.declaration = format!("{key}\n");
            }
        }
        self
    }

    pub fn set(&mut self, name: &str) -> &mut Set {
        self.sets
            .get_mut(name)
            .unwrap_or_else(|| panic!("no set {name}"))
    }

    /// Removes the one rule of a chain that has this text in it, and returns it.
    pub fn remove_rule(&mut self, chain: &str, text: &str) -> String {
        let rules = &mut self
            .chains
            .get_mut(chain)
            .unwrap_or_else(|| panic!("no chain {chain}"))
            .rules;
        let mut found: Vec<_> = rules.extract_if(.., |rule| rule.contains(text)).collect();
        assert_eq!(found.len(), 1, "rules of {chain} with {text}");
        found.remove(0)
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(['{', ',', '}'])
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

fn key(element: &str) -> &str {
    let end = [" comment ", " : "]
        .iter()
        .filter_map(|end| element.find(end))
        .min();
    &element[..end.unwrap_or(element.len())]
}
