import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { conditionOf } from "../condition.ts";
import { plural } from "../format.ts";
import { Empty, Heading, NoGroups, SearchBox } from "../parts/basics.tsx";
import { amendAddress, linkTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";
import { namesLike, type Wire, type Wiring, wiringOf } from "../wiring.ts";

const ROW_HEIGHT = 56;
const KEPT_END = 8;
const MOST_SUGGESTIONS = 12;

type Focus = Partial<Record<"pattern" | "group", string>>;

/** Long names often differ only at their ends, so it is the middle that gives way. */
function Ends({ text }: { text: string }): VNode {
  return (
    <>
      <span title={text}>{text.slice(0, -KEPT_END)}</span>
      <span title={text}>{text.slice(-KEPT_END)}</span>
    </>
  );
}

function Diagram({ patterns, groups, wires }: Wiring): VNode {
  const [focus, setFocus] = useState<Focus | undefined>(undefined);
  const height = Math.max(patterns.length, groups.length) * ROW_HEIGHT;
  const levelOf = <Item,>(item: Item, column: Item[]): number =>
    ((column.indexOf(item) + 0.5) * height) / column.length;
  const lit = new Set(wires.filter(({ pattern, group }) => pattern === focus?.pattern || group.name === focus?.group));
  const litPatterns = new Set([focus?.pattern, ...[...lit].map(({ pattern }) => pattern)]);
  const litGroups = new Set([focus?.group, ...[...lit].map(({ group }) => group.name)]);
  const lighting = (own: Focus) => ({
    onPointerEnter: () => setFocus(own),
    onFocus: () => setFocus(own),
    onPointerLeave: () => setFocus(undefined),
    onBlur: () => setFocus(undefined),
  });
  const curveOf = ({ pattern, group }: Wire): string => {
    const [from, to] = [levelOf(pattern, patterns), levelOf(group, groups)];
    return `M0 ${from}C50 ${from} 50 ${to} 100 ${to}`;
  };
  const hearersOf = (pattern: string): string =>
    wires.flatMap((wire) => (wire.pattern === pattern ? wire.group.name : [])).join(", ");
  return (
    <div class={focus ? "diagram focused" : "diagram"} style={{ height: `${height}px` }}>
      <ul aria-label="Event types">
        {patterns.map((pattern) => (
          <li key={pattern} class={litPatterns.has(pattern) ? "lit" : undefined}>
            <a
              href={linkTo("tail", { pattern })}
              aria-label={`${pattern}, heard by ${hearersOf(pattern)}`}
              {...lighting({ pattern })}
            >
              <code class="ends">
                <Ends text={pattern} />
              </code>
              {pattern === "*" && <small>every type</small>}
            </a>
          </li>
        ))}
      </ul>
      <svg viewBox={`0 0 100 ${height}`} preserveAspectRatio="none" aria-hidden="true">
        {wires.map((wire) => (
          <path
            key={`${wire.pattern} ${wire.group.name}`}
            d={curveOf(wire)}
            class={`${wire.implied ? "implied" : ""} ${lit.has(wire) ? "lit" : ""}`}
          />
        ))}
      </svg>
      <ul aria-label="Groups">
        {groups.map((group) => (
          <li key={group.name} class={litGroups.has(group.name) ? "lit" : undefined}>
            <a href={linkTo("group", { name: group.name })} {...lighting({ group: group.name })}>
              <i class={`dot ${conditionOf(group).tone}`} title={conditionOf(group).label} />
              <span class="name ends">
                <Ends text={group.name} />
              </span>
              <small>{plural(group.instances, "instance")}</small>
            </a>
          </li>
        ))}
      </ul>
    </div>
  );
}

export function Routing({ state, params: { search = "" } }: ViewProps): VNode {
  if (state.groups.length === 0) return <NoGroups />;
  const wiring = wiringOf(state.groups, search.trim());
  const similar = namesLike(state.groups, search.trim()).slice(0, MOST_SUGGESTIONS);
  return (
    <>
      <Heading
        title="Routing"
        about="Which groups hear which types. Each gets its own copy of every event that it hears."
      >
        <SearchBox
          label="Find a type or group"
          value={search}
          onChange={(search) => amendAddress("routing", { search })}
        />
      </Heading>
      {similar.length > 0 && (
        <p class="muted">
          Similar names:
          {similar.map((name) => (
            <a key={name} class="chip" href={linkTo("routing", { search: name })}>
              <code>{name}</code>
            </a>
          ))}
        </p>
      )}
      <section class="card">
        {!wiring ? (
          <Empty icon="alert" tone="warn" title={`"${search.trim()}" is no type, pattern or group`}>
            A type is dot-separated words of letters, digits, "_", "-" and ":". A pattern ends in ".*" or ":*".
          </Empty>
        ) : wiring.groups.length > 0 ? (
          <>
            <div class="columns" aria-hidden="true">
              <span>Event types</span>
              <span>Groups</span>
            </div>
            <Diagram {...wiring} />
            <footer class="wire-key">
              <span>Bound</span>
              <span class="implied">Heard through a wider pattern</span>
            </footer>
          </>
        ) : (
          <Empty icon="search" title={`No group hears "${search.trim()}"`} />
        )}
      </section>
    </>
  );
}
