"""The keys of Vega-Lite 6 that a chart may have under `safe`.

Left out are those that name an address, an element of the page, a stream of the page's events, a
function, or a parser for the data.
"""

from pysb_kernel.output.review import words

KEYS = words(
    """$schema aggregate align anchor and angle animationDuration arc area argmax argmin aria as
    aspect autosize axis axisBand axisBottom axisDiscrete axisLeft axisPoint axisQuantitative
    axisRight axisTemporal axisTop axisX axisXBand axisXDiscrete axisXPoint axisXQuantitative
    axisXTemporal axisY axisYBand axisYDiscrete axisYPoint axisYQuantitative axisYTemporal
    background band bandPaddingInner bandPaddingOuter bandPosition bandSize bandwidth
    bandWithNestedOffsetPaddingInner bandWithNestedOffsetPaddingOuter bar barBandPaddingInner base
    baseline bin bind binned bins binSpacing blend borders bottom bounds box boxplot calculate
    category center circle clamp clear clip clipAngle clipExtent clipHeight coefficient color column
    columnPadding columns concat condition config constant contains content continuousBandSize
    continuousHeight continuousPadding continuousWidth cornerRadius cornerRadiusBottomLeft
    cornerRadiusBottomRight cornerRadiusEnd cornerRadiusTopLeft cornerRadiusTopRight count counts
    countTitle cumulative cursor data date datum day default density description detail dir
    direction disable discreteBandSize discreteHeight discreteWidth distance diverging divide domain
    domainCap domainColor domainDash domainDashOffset domainMax domainMid domainMin domainOpacity
    domainRaw domainWidth dx dy ellipsis empty encoding encodings endAngle equal errorband errorbar
    exponent expr extent extentMajor extentMinor facet field fields fieldTitle fill fillColor filled
    fillOpacity filter fit flatten fold font fontSize fontStyle fontWeight format formatType
    fraction frame framesPerSecond from gamma geoshape gradient gradientDirection
    gradientHorizontalMaxLength gradientHorizontalMinLength gradientLabelLimit gradientLabelOffset
    gradientLength gradientOpacity gradientStrokeColor gradientStrokeWidth gradientThickness
    gradientVerticalMaxLength gradientVerticalMinLength graticule grid gridAlign gridCap gridColor
    gridDash gridDashOffset gridOpacity gridWidth group-subtitle group-title groupby gt gte
    guide-label guide-title hconcat header headerColumn headerFacet headerRow heatmap height hours
    ignorePeers impute innerRadius interpolate interval invalid joinaggregate key keyvals labelAlign
    labelAnchor labelAngle labelBaseline labelBound labelColor labelExpr labelFlush labelFlushOffset
    labelFont labelFontSize labelFontStyle labelFontWeight labelLimit labelLineHeight labelOffset
    labelOpacity labelOrient labelOverlap labelPadding labels labelSeparation latitude latitude2
    layer layout left legend legendX legendY limit line lineBreak lineHeight lobes loess longitude
    longitude2 lookup lt lte mark max maxBandSize maxbins maxExtent maxFontSize maxOpacity maxSize
    maxsteps maxStrokeWidth median merge method milliseconds min minBandSize minExtent minFontSize
    minOpacity minSize minstep minsteps minStrokeWidth minutes month name nearest nice
    normalizedNumberFormat normalizedNumberFormatType not number numberFormat numberFormatType
    offset offsetBandPaddingInner offsetBandPaddingOuter on oneOf op opacity or order ordinal orient
    outerRadius outliers padAngle padding paddingInner paddingOuter parallel parallels param params
    pivot point pointPadding pointRadius position precision probs projection quantile quantileCount
    quantizeCount quarter r1 r2 radius radius2 radius2Offset radiusOffset ramp range rangeMax
    rangeMin ratio react rect rectBandPaddingInner reflectX reflectY regression repeat rescale
    resize resolve reverse right rotate round row rowPadding rule sample scale scheme seconds select
    selection sequence shape size smooth sort spacing spec sphere square stack start startAngle step
    stepMajor stepMinor steps stop stops stroke strokeCap strokeColor strokeDash strokeDashOffset
    strokeJoin strokeMiterLimit strokeOffset strokeOpacity strokeWidth style subtitle subtitleColor
    subtitleFont subtitleFontSize subtitleFontStyle subtitleFontWeight subtitleLineHeight
    subtitlePadding symbol symbolBaseFillColor symbolBaseStrokeColor symbolDash symbolDashOffset
    symbolDirection symbolFillColor symbolLimit symbolOffset symbolOpacity symbolSize
    symbolStrokeColor symbolStrokeWidth symbolType tension test text theta theta2 theta2Offset
    thetaOffset thickness tick tickBand tickBandPaddingInner tickCap tickColor tickCount tickDash
    tickDashOffset tickExtra tickMinStep tickOffset tickOpacity tickRound ticks tickSize tickWidth
    tilt time timeFormat timeFormatType timeUnit timeUnitBandPosition timeUnitBandSize title
    titleAlign titleAnchor titleAngle titleBaseline titleColor titleFont titleFontSize
    titleFontStyle titleFontWeight titleLimit titleLineHeight titleOpacity titleOrient titlePadding
    titleX titleY toggle tooltip tooltipFormat top trail transform translate type unionWith unit
    unselectedOpacity useUnaggregatedDomain utc valid value values vconcat view views week width
    window x x1 x2 x2Offset xError xError2 xOffset xReverse y y1 y2 y2Offset year yError yError2
    yOffset zero zindex zoom
    """
)
