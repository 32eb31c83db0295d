//! The derive macros of `telpher-datatype`. Use them through that crate, or through `telpher`.
//!
//! The macros write `unsafe impl`s on behalf of safe code, so the generated code checks everything that it relies on.
//!
//! - The struct that is compiled need not be the one that a derive saw: another macro may rewrite it, or expand a
//!   field's type differently each time. So every mention of a type is checked against the real field.
//! - The user chooses the path of `telpher_datatype`. So an impl reaches everything that it relies on through the trait
//!   that it implements, and defines an item that no other crate's trait has. If that trait is ours, so is the rest.

mod input;

use input::{Field, Struct};
use proc_macro::TokenStream;
use proc_macro2::{Span, TokenStream as TokenStream2};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Generics, Ident, Result, parse_quote};

/// Describes a struct by its fields, in the order of their declaration, leaving out padding. It implements
/// `Receivable` too, if every skipped field has a `Default`.
///
/// | Attribute | On | Effect |
/// | --- | --- | --- |
/// | `#[telpher(skip)]` | a field | It is neither sent nor received, and can be of any type. |
/// | `#[telpher(crate = path)]` | the struct | Names `telpher_datatype`, where neither it nor `telpher` is a dependency. |
#[proc_macro_derive(Element, attributes(telpher))]
pub fn derive_element(input: TokenStream) -> TokenStream {
    derive(input, |parsed| Ok(element(parsed)))
}

/// Marks a `#[repr(C)]` struct of plain fields, without padding, as plain data. It implements `Element` too.
#[proc_macro_derive(Plain, attributes(telpher))]
pub fn derive_plain(input: TokenStream) -> TokenStream {
    derive(input, plain)
}

/// Replaces the item with the attribute's arguments, after a derive above has seen the original. Only for testing the
/// derives.
#[cfg(feature = "test-hooks")]
#[doc(hidden)]
#[proc_macro_attribute]
pub fn replace(with: TokenStream, _: TokenStream) -> TokenStream {
    with
}

fn derive(input: TokenStream, expand: fn(&Struct<'_>) -> Result<TokenStream2>) -> TokenStream {
    let code = syn::parse(input).and_then(|input| expand(&Struct::parse(&input)?));
    code.unwrap_or_else(Error::into_compile_error).into()
}

/// A slice of the fields' descriptions, each made by `describe`, which is a method of `Fields`.
fn described(fields: &[Field<'_>], describe: &TokenStream2) -> TokenStream2 {
    let this = Ident::new("this", Span::mixed_site());
    let fields = fields.iter().map(|Field { member, ty }| {
        // A raw pointer, since a field may be unaligned, and since a reference would be coerced through `Deref`.
        let pointer = quote_spanned!(ty.span()=> &raw const #this.#member);
        quote!(#describe::<#ty>(::core::mem::offset_of!(Self, #member), |#this| #pointer))
    });
    quote!(&[#(#fields),*])
}

fn element(parsed @ Struct { input, fields, root, .. }: &Struct<'_>) -> TokenStream2 {
    let name = &input.ident;
    let mut generics = input.generics.clone();
    if !generics.params.is_empty() {
        let bounds = &mut generics.make_where_clause().predicates;
        bounds.push(parse_quote!(Self: ::core::marker::Send + ::core::marker::Sync + 'static));
        for Field { ty, .. } in fields {
            bounds.push(parse_quote!(#ty: #root::Element));
        }
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let receivable = receivable(parsed, generics.clone());

    let describer = quote!(<Self as #root::Element>::DERIVE_ELEMENT);
    let (members, skips) = (fields.iter().map(|field| &field.member), !parsed.skipped.is_empty());
    let fields = described(fields, &quote!(#describer.element));

    // The pattern proves that these are distinct fields of a struct, and so disjoint. The compiler gives their offsets,
    // so the layout covers, once each, just the bytes that the fields' own implementations vouch for.
    quote! {
        #[automatically_derived]
        unsafe impl #parameters #root::Element for #name #arguments #bounds {
            const PLAIN: bool = #describer.are_plain(#fields);
            const SKIPS: bool = #skips || #describer.any_skips(#fields);
            const SEQUENCE: #root::derived::Sequence = #describer.sequence(#fields);

            fn describe() -> ::core::result::Result<#root::Datatype, #root::Error> {
                let _ = |&Self { #(#members: _,)* .. }: &Self| ();
                #describer.describe(#fields)
            }
        }

        #receivable
    }
}

/// A bound with `for<'_>` may be false without an error, and then the struct just does not get the trait.
fn receivable(
    Struct { input, fields, skipped, root, .. }: &Struct<'_>,
    mut generics: Generics,
) -> TokenStream2 {
    let (mut values, bounds) = (Vec::new(), &mut generics.make_where_clause().predicates);
    for Field { member, ty } in fields {
        bounds.push(parse_quote!(for<'telpher> #ty: #root::Receivable));
        values.push(quote!(#member: #root::Receivable::blank()));
    }
    for (Field { member, ty }, _) in skipped {
        bounds.push(parse_quote!(for<'telpher> #ty: ::core::default::Default));
        values.push(quote!(#member: ::core::default::Default::default()));
    }
    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    quote! {
        #[automatically_derived]
        impl #parameters #root::Receivable for #name #arguments #bounds {
            fn blank() -> Self {
                Self { #(#values),* }
            }
        }
    }
}

fn plain(parsed: &Struct<'_>) -> Result<TokenStream2> {
    let Struct { input, fields, root, .. } = parsed;
    let name = &input.ident;
    if let Some(&(_, span)) = parsed.skipped.first() {
        let message =
            "every byte of a `Plain` type is sent: to skip a field, derive `Element` instead";
        return Err(Error::new(span, message));
    } else if !input.generics.params.is_empty() {
        let message = "a generic struct cannot be checked for padding: derive `Element` instead";
        return Err(Error::new_spanned(&input.generics, message));
    } else if !parsed.keeps_order {
        let message = "`Plain` needs `#[repr(C)]`, so that the fields lie in the order declared";
        return Err(Error::new_spanned(name, message));
    }

    let element = element(parsed);
    let describer = quote!(<Self as #root::Plain>::DERIVE_PLAIN);
    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    let fields = described(fields, &quote!(#describer.plain));
    let padded =
        format!("`{name}` has padding: reorder its fields, or derive `Element` instead of `Plain`");

    // The closure's first pattern rules out a union, and its second any further field. The final `const` forces the
    // check to be evaluated.
    Ok(quote! {
        #element

        #[automatically_derived]
        unsafe impl #root::Plain for #name {
            const CHECK_PLAIN: () = {
                let _ = |&Self { .. }: &Self, &Self { #(#members: _),* }: &Self| ();
                #describer.check_plain(#fields, #padded)
            };
        }

        const _: () = <#name as #root::Plain>::CHECK_PLAIN;
    })
}
