"""The elements and attributes that may appear in the notebook's own page."""

from pysb_kernel.output.review import words

# None of these has raw text, so markup made of them reads the same to any parser.
HTML_TAGS = words(
    """a abbr address article aside audio b bdi bdo big blockquote br button caption center cite
    code col colgroup dd del details dfn div dl dt em figcaption figure font footer h1 h2 h3 h4 h5
    h6 header hr i img input ins kbd label li mark meter nav ol p pre progress q rp rt ruby s samp
    section small source span strike strong sub summary sup table tbody td tfoot th thead time tr
    tt u ul var video wbr"""
)
SVG_TAGS = words(
    """svg g defs symbol use path rect circle ellipse line polyline polygon text tspan marker
    clipPath linearGradient radialGradient stop pattern"""
)
MATH_TAGS = words(
    """math mi mn mo ms mtext mspace mrow mfrac msqrt mroot mstyle mpadded mphantom msub msup
    msubsup munder mover munderover mtable mtr mtd menclose merror mfenced mmultiscripts mprescripts
    none semantics annotation"""
)
TAGS = HTML_TAGS | SVG_TAGS | MATH_TAGS
VOID_TAGS = words("br col hr img input source wbr")
# A parser copies one of these into each later block, if something other than its end tag closed it.
FORMATTING_TAGS = words("a b big code em font i s small strike strong tt u")

# An element of a group ends the one before it, with no end tag.
SIBLINGS = {
    "p": words("p"),
    "li": words("li p"),
    "dt": words("dt dd p"),
    "dd": words("dt dd p"),
    "td": words("td th p"),
    "th": words("td th p"),
    "tr": words("td th tr p"),
}

# Dropping one of these loses something, so it is reported. Any other unknown tag is only a wrapper.
LOADING_TAGS = words("applet base embed frame iframe image link object portal track")
INTERACTIVE_TAGS = words(
    "animate canvas dialog foreignobject form map select set template textarea"
)

PLAIN_ATTRIBUTES = words(
    """abbr align alt aria-hidden aria-label autoplay bgcolor border cellpadding cellspacing checked
    class color cols colspan controls datetime dir disabled face halign headers height hidden high
    id lang loop low max min muted nowrap open optimum reversed role rowspan rules scope size span
    start summary title type valign value width
    cx cy d dx dy fill-opacity fill-rule font-family font-size font-style font-weight gradientUnits
    dominant-baseline markerHeight markerWidth offset opacity orient patternUnits points
    preserveAspectRatio r refX refY rx ry stop-color stop-opacity stroke-dasharray stroke-linecap
    stroke-linejoin stroke-opacity stroke-width text-anchor transform viewBox x x1 x2 y y1 y2
    accent accentunder close columnalign depth display displaystyle encoding fence largeop
    linethickness lspace mathcolor mathsize mathvariant maxsize minsize movablelimits notation
    rspace scriptlevel separator separators stretchy symmetric xmlns
    data-param-prefix"""
)
PAINT_ATTRIBUTES = words("fill stroke clip-path marker-start marker-mid marker-end")
LOADING_ATTRIBUTES = words(
    "action background data data-commandlinker-command formaction href ping poster src srcset"
)
ATTRIBUTES = PLAIN_ATTRIBUTES | PAINT_ATTRIBUTES | words("for href name poster src style target")
