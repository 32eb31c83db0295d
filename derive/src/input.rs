//! Reads a struct's fields and attributes.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::format_ident;
use syn::spanned::Spanned;
use syn::{Attribute, Data, DeriveInput, Error, Member, Path, Result, Type, parse_quote};

pub struct Struct<'a> {
    pub input: &'a DeriveInput,
    /// The fields that are not skipped.
    pub fields: Vec<Field<'a>>,
    /// The others, each with the span of its `skip` attribute.
    pub skipped: Vec<(Field<'a>, Span)>,
    /// Whether its `repr` lays the fields out in the order declared.
    pub keeps_order: bool,
    /// The path of `telpher_datatype`.
    pub root: Path,
}

pub struct Field<'a> {
    pub member: Member,
    pub ty: &'a Type,
}

impl<'a> Struct<'a> {
    pub fn parse(input: &'a DeriveInput) -> Result<Self> {
        let Data::Struct(data) = &input.data else {
            let message = "only a struct can be described, since a peer could send a value that an enum does not have";
            return Err(Error::new_spanned(&input.ident, message));
        };

        let (mut fields, mut skipped) = (Vec::new(), Vec::new());
        for (field, member) in data.fields.iter().zip(data.fields.members()) {
            let mut skip = None;
            for attribute in named(&field.attrs, "telpher") {
                attribute.parse_nested_meta(|meta| {
                    if !meta.path.is_ident("skip") {
                        return Err(meta.error("expected `skip`"));
                    }
                    skip = Some(meta.path.span());
                    Ok(())
                })?;
            }
            let field = Field { member, ty: &field.ty };
            match skip {
                Some(span) => skipped.push((field, span)),
                None => fields.push(field),
            }
        }

        let mut root = None;
        for attribute in named(&input.attrs, "telpher") {
            attribute.parse_nested_meta(|meta| {
                if !meta.path.is_ident("crate") {
                    return Err(meta.error("expected `crate = path`"));
                }
                root = Some(meta.value()?.parse()?);
                Ok(())
            })?;
        }

        let keeps_order = named(&input.attrs, "repr")
            .flat_map(|attribute| attribute.parse_args::<TokenStream>().unwrap_or_default())
            .any(|token| matches!(token, TokenTree::Ident(word) if word == "C" || word == "transparent"));
        Ok(Self { input, fields, skipped, keeps_order, root: root.unwrap_or_else(find_root) })
    }
}

fn named<'a>(attributes: &'a [Attribute], name: &'a str) -> impl Iterator<Item = &'a Attribute> {
    attributes.iter().filter(move |attribute| attribute.path().is_ident(name))
}

/// Looks in the user's manifest for either crate that exports the traits, under whatever name it has there.
fn find_root() -> Path {
    let dependency = |package| match crate_name(package) {
        Ok(FoundCrate::Name(name)) => Some(format_ident!("{name}")),
        Ok(FoundCrate::Itself) | Err(_) => None,
    };
    if let Some(name) = dependency("telpher-datatype") {
        parse_quote!(::#name)
    } else if let Some(name) = dependency("telpher") {
        parse_quote!(::#name::datatype)
    } else {
        parse_quote!(::telpher_datatype)
    }
}
