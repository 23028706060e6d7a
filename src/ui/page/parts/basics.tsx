import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import type { Condition, Tone } from "../condition.ts";
import { count } from "../format.ts";
import { linkTo } from "../route.ts";
import { Icon, type IconName } from "./icon.tsx";

interface Parent {
  children?: ComponentChildren;
}

export function Pill({ tone, label }: Condition): VNode {
  return <span class={`pill ${tone}`}>{label}</span>;
}

export function Heading({ title, about, children }: Parent & { title: string; about?: ComponentChildren }): VNode {
  return (
    <div class="heading">
      <div>
        <h1>{title}</h1>
        {about && <p>{about}</p>}
      </div>
      {children}
    </div>
  );
}

export function Card({ title, aside, children }: Parent & { title: string; aside?: ComponentChildren }): VNode {
  return (
    <section class="card" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {aside}
      </header>
      {children}
    </section>
  );
}

export function Empty(props: Parent & { icon: IconName; title: string; tone?: Tone }): VNode {
  return (
    <div class="empty">
      <span class={`emblem ${props.tone ?? "plain"}`}>
        <Icon name={props.icon} />
      </span>
      <h3>{props.title}</h3>
      {props.children && <p>{props.children}</p>}
    </div>
  );
}

export function Notice(props: Parent & { tone: Tone; icon?: IconName; role?: "alert" | "status" }): VNode {
  return (
    <p class={`notice ${props.tone}`} role={props.role}>
      <Icon name={props.icon ?? "alert"} />
      <span>{props.children}</span>
    </p>
  );
}

/** A narrow window has no table head, and shows `label` beside the value. */
export function NumberCell({ label, children }: Parent & { label: string }): VNode {
  return (
    <td class="number" data-label={label}>
      {children}
    </td>
  );
}

export function NoGroups(): VNode {
  return (
    <section class="card">
      <Empty icon="lanes" title="No groups yet">
        A group appears here once a service that defines it has called <code>start()</code> or <code>setup()</code> in
        this namespace.
      </Empty>
    </section>
  );
}

export function NoSuchGroup({ name }: { name: string }): VNode {
  return (
    <section class="card">
      <Empty icon="search" title={`There is no group "${name}"`}>
        It may have been deleted. <a href={linkTo("overview")}>See all groups</a>.
      </Empty>
    </section>
  );
}

export function GroupLink({ name }: { name: string }): VNode {
  return (
    <a class="name" href={linkTo("group", { name })}>
      {name}
    </a>
  );
}

/** A count of things that are wrong, which leads to them. */
export function Trouble({ amount, tone, href }: { amount: number; tone: Tone; href: string }): VNode {
  return amount === 0 ? (
    <span class="muted">0</span>
  ) : (
    <a class={`trouble ${tone}`} href={href}>
      {count(amount)}
    </a>
  );
}

/** A form's field. What is typed stays until `applied` changes, as it does with the browser's Back. */
export function Field({ name, label, applied }: { name: string; label: string; applied: string }): VNode {
  const [value, setValue] = useState(applied);
  useLayoutEffect(() => setValue(applied), [applied]);
  return <SearchBox name={name} label={label} value={value} onChange={setValue} />;
}

export function SearchBox(props: {
  name?: string;
  label: string;
  value: string;
  onChange(value: string): void;
}): VNode {
  return (
    <input
      type="search"
      name={props.name}
      autocomplete="off"
      aria-label={props.label}
      placeholder={props.label}
      autocapitalize="off"
      spellcheck={false}
      value={props.value}
      onInput={(event) => props.onChange(event.currentTarget.value)}
    />
  );
}
