import { options, render } from "preact";
import { App } from "./app.tsx";
import { visible } from "./format.ts";

// Every text passes here, so that no view can forget. A text node's `props` are its text.
options.vnode = (node: { props: unknown }): void => {
  if (typeof node.props === "string") node.props = visible(node.props);
};

render(<App />, document.getElementById("app") as HTMLElement);
