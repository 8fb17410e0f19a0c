//! Targets: which nodes a command or an assignment is for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use wildmatch::WildMatch;

use crate::diagnostic::did_you_mean;
use crate::fleet::Member;

const LONGEST: usize = 1 << 20;
const DEEPEST: usize = 32;

#[derive(Clone)]
pub struct Target {
    text: String,
    test: Test,
}

#[derive(Clone)]
enum Test {
    Any(Vec<Test>),
    All(Vec<Test>),
    Not(Box<Test>),
    Is(Subject, Globs),
}

#[derive(Clone, PartialEq)]
enum Subject {
    Id,
    Pool,
    Role,
    Label(String),
    /// A JSON pointer.
    Fact(String),
}

/// A comma list. Plain names are kept apart, so that a long list of them stays quick.
#[derive(Clone)]
struct Globs {
    names: BTreeSet<String>,
    patterns: Vec<WildMatch>,
}

impl Globs {
    fn example(&self) -> Option<String> {
        self.names
            .first()
            .cloned()
            .or(self.patterns.first().map(|pattern| pattern.to_string().replace(['*', '?'], "x")))
    }

    fn matches(&self, text: &str) -> bool {
        self.names.contains(text) || self.patterns.iter().any(|pattern| pattern.matches(text))
    }
}

impl Target {
    /// `facts` is needed only if [`Self::reads_facts`].
    pub fn matches(&self, member: &Member, facts: Option<&serde_json::Value>) -> bool {
        self.test.holds(member, facts)
    }

    pub fn reads_facts(&self) -> bool {
        self.test.terms().any(|(subject, _)| matches!(subject, Subject::Fact(_)))
    }

    pub(crate) fn reads_roles(&self) -> bool {
        self.test.terms().any(|(subject, _)| *subject == Subject::Role)
    }

    /// The IDs that it spells out in full, other than under a `not`.
    pub fn named(&self) -> Vec<&str> {
        fn collect<'a>(test: &'a Test, names: &mut Vec<&'a str>) {
            match test {
                Test::Any(tests) | Test::All(tests) => {
                    tests.iter().for_each(|test| collect(test, names))
                }
                Test::Is(Subject::Id, globs) => {
                    names.extend(globs.names.iter().map(String::as_str))
                }
                _ => {}
            }
        }
        let mut names = Vec::new();
        collect(&self.test, &mut names);
        names
    }

    /// An ID that it is likely to match.
    pub(crate) fn example(&self) -> Option<String> {
        let (_, globs) = self.test.terms().find(|(subject, _)| **subject == Subject::Id)?;
        globs.example()
    }

    /// Labels that it is likely to match.
    pub(crate) fn example_labels(&self) -> BTreeMap<String, String> {
        let label = |(subject, globs): (&Subject, &Globs)| match subject {
            Subject::Label(key) => Some((key.clone(), globs.example()?)),
            _ => None,
        };
        self.test.terms().filter_map(label).collect()
    }
}

impl Test {
    fn holds(&self, member: &Member, facts: Option<&serde_json::Value>) -> bool {
        match self {
            Self::Any(tests) => tests.iter().any(|test| test.holds(member, facts)),
            Self::All(tests) => tests.iter().all(|test| test.holds(member, facts)),
            Self::Not(test) => !test.holds(member, facts),
            Self::Is(Subject::Id, globs) => globs.matches(member.id.as_str()),
            Self::Is(Subject::Pool, globs) => {
                member.pool.as_ref().is_some_and(|pool| globs.matches(pool))
            }
            Self::Is(Subject::Role, globs) => member.roles.iter().any(|role| globs.matches(role)),
            Self::Is(Subject::Label(key), globs) => {
                member.labels.get(key).is_some_and(|value| globs.matches(value))
            }
            Self::Is(Subject::Fact(pointer), globs) => facts
                .and_then(|facts| facts.pointer(pointer))
                .is_some_and(|fact| fact_matches(fact, globs)),
        }
    }

    fn terms(&self) -> Box<dyn Iterator<Item = (&Subject, &Globs)> + '_> {
        match self {
            Self::Any(tests) | Self::All(tests) => Box::new(tests.iter().flat_map(Self::terms)),
            Self::Not(test) => test.terms(),
            Self::Is(subject, globs) => Box::new([(subject, globs)].into_iter()),
        }
    }
}

fn fact_matches(fact: &serde_json::Value, globs: &Globs) -> bool {
    match fact {
        serde_json::Value::String(text) => globs.matches(text),
        serde_json::Value::Array(items) => items.iter().any(|item| fact_matches(item, globs)),
        serde_json::Value::Object(_) | serde_json::Value::Null => false,
        other => globs.matches(&other.to_string()),
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("a target may be {LONGEST} bytes long"));
        }
        let words = words(text);
        let mut parser = Parser { words: &words };
        let test = parser.any(0).and_then(|test| match parser.words.first() {
            None => Ok(test),
            Some(word) => Err(format!("expected `and`, `or` or a comma before `{word}`")),
        });
        test.map(|test| Self { text: text.trim().to_owned(), test })
            .map_err(|why| format!("bad target {text:?}: {why}"))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

saltern_common::serde_as_text!(Target);

/// Spaces around a comma or an equals sign do not end a word.
fn words(text: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for word in text.replace('(', " ( ").replace(')', " ) ").split_whitespace() {
        match words.last_mut() {
            Some(last)
                if word != "("
                    && word != ")"
                    && (last.ends_with([',', '=']) || word.starts_with([',', '='])) =>
            {
                last.push_str(word)
            }
            _ => words.push(word.to_owned()),
        }
    }
    words
}

struct Parser<'a> {
    words: &'a [String],
}

impl Parser<'_> {
    fn take(&mut self, keyword: &str) -> bool {
        let found = self.words.first().is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        self.words = &self.words[usize::from(found)..];
        found
    }

    fn any(&mut self, depth: usize) -> Result<Test, String> {
        let mut tests = vec![self.all(depth)?];
        while self.take("or") {
            tests.push(self.all(depth)?);
        }
        Ok(Test::Any(tests))
    }

    fn all(&mut self, depth: usize) -> Result<Test, String> {
        let mut tests = vec![self.one(depth)?];
        while self.take("and") {
            tests.push(self.one(depth)?);
        }
        Ok(Test::All(tests))
    }

    fn one(&mut self, depth: usize) -> Result<Test, String> {
        if depth > DEEPEST {
            return Err(format!("it may nest {DEEPEST} deep"));
        }
        if self.take("not") {
            return Ok(Test::Not(self.one(depth + 1)?.into()));
        }
        if self.take("(") {
            let test = self.any(depth + 1)?;
            return if self.take(")") {
                Ok(test)
            } else {
                Err("a bracket is not closed".to_owned())
            };
        }
        match self.words.split_first() {
            Some((word, rest)) if !["and", "or", ")"].contains(&&*word.to_lowercase()) => {
                self.words = rest;
                term(word)
            }
            Some((word, _)) => Err(format!("expected a glob or PATH=GLOB before `{word}`")),
            None => Err("expected a glob or PATH=GLOB at its end".to_owned()),
        }
    }
}

fn term(word: &str) -> Result<Test, String> {
    let (path, list) = word.split_once('=').unwrap_or(("id", word));
    let subject = match path.split_once('.').unwrap_or((path, "")) {
        ("id", "") => Subject::Id,
        ("pool", "") => Subject::Pool,
        ("role", "") => Subject::Role,
        _ if path.ends_with('!') => return Err("for `a!=b`, write `not a=b`".to_owned()),
        ("labels", key) if !key.is_empty() => Subject::Label(key.to_owned()),
        ("facts", keys) if !keys.is_empty() => fact(keys)?,
        (first, _) => {
            let known = ["id", "pool", "role", "labels", "facts"];
            let near = did_you_mean(first, known.into_iter().filter(|it| *it != first));
            return Err(format!(
                "`{path}` is none of id, pool, role, labels.KEY and facts.PATH{near}"
            ));
        }
    };
    if list.split(',').any(|glob| glob.is_empty() || glob.contains('=')) {
        return Err(format!(
            "`{word}` has an empty name or a second `=`; join two tests with `and` or `or`"
        ));
    }
    if subject == Subject::Id && list.contains(['[', '{', '|', '^', '!']) {
        return Err("a glob knows only `*` and `?`".to_owned());
    }
    let (patterns, names): (Vec<_>, Vec<_>) =
        list.split(',').partition(|glob| glob.contains(['*', '?']));
    let globs = Globs {
        names: names.into_iter().map(str::to_owned).collect(),
        patterns: patterns.into_iter().map(WildMatch::new).collect(),
    };
    Ok(Test::Is(subject, globs))
}

/// A misspelt fact would match nothing, and under `not` everything.
fn fact(keys: &str) -> Result<Subject, String> {
    let known = crate::fleet::facts_value(&Default::default());
    let path: Vec<_> = keys.split('.').map(str::to_owned).collect();
    if !["custom", "disks", "addresses"].contains(&&*path[0]) {
        crate::scope::Missing::follow(&known, "facts", &path).map_err(|missing| {
            format!("{}; {}", missing.message, missing.help.unwrap_or_default())
        })?;
    }
    Ok(Subject::Fact(path.iter().flat_map(|key| ["/", key]).collect()))
}
