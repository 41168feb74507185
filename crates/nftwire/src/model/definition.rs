//! All of a set but its elements.

use std::sync::Arc;
use std::time::Duration;

use super::{Live, LocalNames, Name, ObjectKind, Statement};
use crate::expr::{Base, Expression, Field};
use crate::value::{DataType, packed_len};

/// The parts of a key or a value. Two shapes are equal if their types are.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub types: Vec<DataType>,
    /// What `typeof` names for each part. Empty if the set is declared with `type`.
    pub examples: Vec<Expression>,
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        self.types == other.types
    }
}

impl Shape {
    pub fn of(expression: &Expression) -> Self {
        let parts = expression.parts();
        // A map's result has no type before the map is known. A commit refuses the empty type.
        let example = |part: &Expression| match part.is_tracked_port() {
            // nft 1.0.6 cannot tell the type of such a port in a declaration.
            true => Some(Expression::Field(Field::TH_DPORT)),
            false => Self::example(part),
        };
        let types = parts
            .iter()
            .map(|part| part.data_type(&()).unwrap_or(DataType::big(0)))
            .collect();
        Self {
            types,
            examples: parts
                .iter()
                .map(example)
                .collect::<Option<_>>()
                .unwrap_or_default(),
        }
    }

    /// An expression of the same type that `typeof` can name.
    fn example(part: &Expression) -> Option<Expression> {
        match part {
            Expression::Bitwise(bitwise) => Self::example(&bitwise.input),
            Expression::Hash(hash) => Some(Expression::Numgen {
                random: true,
                modulus: hash.modulus,
                offset: 0,
            }),
            Expression::Field(_)
            | Expression::Payload { .. }
            | Expression::Fib(_)
            | Expression::Numgen { .. } => Some(part.clone()),
            Expression::Instruction(_) | Expression::Shift(..) => {
                Self::example_of(part.data_type(&())?)
            }
            _ => None,
        }
    }

    /// Names some expression of the right type for each part, unless the parts are named.
    pub fn find_examples(&mut self) {
        if self.examples.is_empty() {
            let examples = self.types.iter().copied().map(Self::example_of);
            self.examples = examples.collect::<Option<_>>().unwrap_or_default();
        }
    }

    fn example_of(part: DataType) -> Option<Expression> {
        match part {
            DataType::INTEGER => Some(Expression::Numgen {
                random: false,
                modulus: 1,
                offset: 0,
            }),
            DataType::PROTO => Some(Expression::Field(Field::L4PROTO)),
            _ if part == DataType::big(part.bits) => Some(Expression::Payload {
                base: Base::Network,
                offset: 0,
                len: part.size() as u8,
            }),
            _ => Field::all()
                .find(|field| field.data_type() == part)
                .map(Expression::Field),
        }
    }

    pub fn len(&self) -> usize {
        packed_len(&self.types)
    }
}

/// What a set holds for each key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Nothing,
    Verdicts,
    Values(Shape),
    /// Each value is two of the shape in a row: the lowest and the highest.
    Ranges(Shape),
    Objects(ObjectKind),
}

/// The kernel's flags that a user chooses.
pub(crate) struct SetFlags;

impl SetFlags {
    pub const ANONYMOUS: u32 = 0x1;
    pub const CONSTANT: u32 = 0x2;
    pub const INTERVAL: u32 = 0x4;
    pub const TIMEOUT: u32 = 0x10;
    pub const DYNAMIC: u32 = 0x20;
    pub const ALL: u32 = 0x37;
}

/// The name, the types and the options of a set or a map.
#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    pub(crate) name: Name,
    pub(crate) key: Shape,
    pub(crate) content: Content,
    pub(crate) flags: u32,
    pub(crate) size: Option<u32>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) gc_interval: Option<Duration>,
    pub(crate) save_memory: bool,
    pub(crate) auto_merge: bool,
    /// What each element gets a copy of.
    pub(crate) statements: Vec<Statement>,
    pub(crate) comment: Option<Name>,
    /// What the numbers of interfaces and cgroups in it stood for when it was read.
    pub(crate) names: Live<LocalNames>,
}

impl Definition {
    pub(crate) fn new(name: Name, key: &Expression) -> Self {
        Self::with_shape(name, Shape::of(key))
    }

    pub(crate) fn with_shape(name: Name, key: Shape) -> Self {
        Self {
            name,
            key,
            content: Content::Nothing,
            flags: 0,
            size: None,
            timeout: None,
            gc_interval: None,
            save_memory: false,
            auto_merge: false,
            statements: Vec::new(),
            comment: None,
            names: Live::default(),
        }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of each part of a key.
    pub fn key_types(&self) -> &[DataType] {
        &self.key.types
    }

    /// The type of each part of a value. Empty for a set, and for a map of verdicts or objects.
    pub fn value_types(&self) -> &[DataType] {
        self.value_shape().map_or(&[], |shape| &shape.types)
    }

    pub(crate) fn value_shape(&self) -> Option<&Shape> {
        match &self.content {
            Content::Values(shape) | Content::Ranges(shape) => Some(shape),
            _ => None,
        }
    }

    /// The length of a map's values.
    pub(crate) fn value_len(&self) -> usize {
        match &self.content {
            Content::Values(shape) => shape.len(),
            Content::Ranges(shape) => shape.len() * 2,
            _ => 0,
        }
    }

    /// Whether it holds something for each key.
    pub fn is_map(&self) -> bool {
        !matches!(self.content, Content::Nothing)
    }

    /// Whether rules change it.
    pub fn is_dynamic(&self) -> bool {
        self.has(SetFlags::DYNAMIC)
    }

    /// Whether its elements can be ranges.
    pub fn has_intervals(&self) -> bool {
        self.has(SetFlags::INTERVAL)
    }

    /// The most elements that it takes.
    pub fn get_size(&self) -> Option<u32> {
        self.size
    }

    /// How long its elements live, unless they have a timeout of their own.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    #[inline]
    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether the kernel keeps each range as two elements: its start, and the key after its end.
    pub(crate) fn has_end_elements(&self) -> bool {
        self.has_intervals() && self.key.types.len() == 1
    }
}

/// Somewhere to look up what a rule refers to.
pub(crate) trait Sets {
    fn definition(&self, name: &str) -> Option<&Definition>;
}

impl Sets for () {
    fn definition(&self, _: &str) -> Option<&Definition> {
        None
    }
}

impl Sets for Vec<Arc<Definition>> {
    fn definition(&self, name: &str) -> Option<&Definition> {
        self.iter()
            .find(|definition| definition.name() == name)
            .map(Arc::as_ref)
    }
}
